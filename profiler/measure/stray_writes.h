// Finds writes outside a live buffer, and the steps that made them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "profiler/measure/profile.h"
#include "profiler/measure/tracer.h"
#include "profiler/verify/lives.h"
#include "runtime/core/device.h"

namespace memplan {

// Another device, with room on both sides of each allocation, so that a write
// just beyond one does no harm and can be seen.
class MarginDevice final : public Device {
 public:
  static constexpr int64_t kMarginBytes = 64 << 10;

  explicit MarginDevice(Device& device) : device_(device) {}

  // With their margins.
  std::span<const std::span<std::byte>> allocations() const {
    return allocations_;
  }

  Status Allocate(int64_t bytes, bool sparse,
                  std::span<std::byte>& memory) override {
    std::span<std::byte> whole;
    MEMPLAN_TRY(device_.Allocate(bytes + 2 * kMarginBytes, sparse, whole));
    allocations_.push_back(whole);
    memory = whole.subspan(kMarginBytes, bytes);
    return {};
  }

  void Free(std::span<std::byte> memory) override {
    const auto whole = std::ranges::find(
        allocations_, memory.data() - kMarginBytes,
        [](std::span<std::byte> each) { return each.data(); });
    device_.Free(*whole);
    allocations_.erase(whole);
  }

  const char* name() const override { return device_.name(); }
  bool is_host() const override { return device_.is_host(); }
  Status QueryMemory(std::optional<MemoryUse>& use) override {
    return device_.QueryMemory(use);
  }
  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    return device_.MakeBackend(options, backend);
  }
  void Discard(std::span<std::byte> range) override { device_.Discard(range); }
  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return device_.Copy(from, to);
  }
  Status Fill(std::span<std::byte> range, std::byte value) override {
    return device_.Fill(range, value);
  }

 private:
  Device& device_;
  std::vector<std::span<std::byte>> allocations_;
};

// What memory holds where nothing is live: unlikely as a result in any type.
inline constexpr std::byte kUntouched{0xA5};

// A kernel's fault: a change to any byte of the arenas, the state, the external
// inputs or the margins that is no element of its step's results. It takes one
// run, and a second if there is a step to name. The session must have been
// loaded on `device`; `prepare` readies it for a run. `values` are those of a
// traced run, if one ended, and `lives` those that the plan gives.
llvm::Error FindStrayWrites(Session& session, const MarginDevice& device,
                            llvm::function_ref<llvm::Error()> prepare,
                            std::span<const ObservedValue> values,
                            std::span<const Life> lives, Findings& findings);

// A plan's fault: a step that ran and wrote a buffer at a time when its bytes
// were another's. `lives` are in order of their beginnings.
void FindUntimelyWrites(const Session& session, std::span<const Life> lives,
                        std::span<const StepTime> steps_run,
                        Findings& findings);

}  // namespace memplan
