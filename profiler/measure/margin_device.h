#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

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

}  // namespace memplan
