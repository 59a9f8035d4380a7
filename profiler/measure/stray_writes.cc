#include "profiler/measure/stray_writes.h"

#include <cstdlib>
#include <cstring>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <string>

#include "llvm/ADT/SmallVector.h"
#include "profiler/verify/byte_runs.h"
#include "runtime/core/executor.h"
#include "schema/layout.h"

namespace memplan {
namespace {

// Makes `copy` equal `bytes` over the run. Returns where they first differed,
// or else the run's end.
int64_t Reconcile(const std::byte* bytes, std::byte* copy, ByteRange run) {
  if (std::memcmp(bytes + run.begin, copy + run.begin, run.size()) == 0) {
    return run.end;
  }
  int64_t first = run.begin;
  while (bytes[first] == copy[first]) ++first;
  std::memcpy(copy + first, bytes + first, run.end - first);
  return first;
}

// What a device's memory should hold, kept on the host. Each call costs the
// bytes that it names; on a GPU, a tensor's whole extent. A tensor or range
// must lie within one that was covered. No step may be running.
class Shadow {
 public:
  explicit Shadow(Device& device) : device_(device) {}

  // From now on, the memory should stay as it is.
  Status Cover(std::span<const std::byte> memory) {
    std::vector<std::byte>& copy = copies_[memory.data()];
    copy.resize(memory.size());
    return device_.Copy(memory, copy.data());
  }

  // These set `changed` to the first byte that is not as it should be, or to
  // null. The change is then accepted, so that it is reported once.
  Status Check(std::span<const std::byte> range, const std::byte*& changed) {
    // So that a whole arena is not held on the host twice.
    constexpr size_t kPieceBytes = 16 << 20;
    changed = nullptr;
    while (!range.empty()) {
      const auto piece = range.first(std::min(range.size(), kPieceBytes));
      const std::byte* bytes = nullptr;
      MEMPLAN_TRY(Fetch(piece, bytes));
      const int64_t at =
          Reconcile(bytes, CopyOf(piece.data()), {0, std::ssize(piece)});
      if (changed == nullptr && at < std::ssize(piece)) changed = &piece[at];
      range = range.subspan(piece.size());
    }
    return {};
  }

  Status Check(const TensorRef& tensor, const std::byte*& changed) {
    const ByteRange extent = ExtentFromData(tensor);
    const std::span<const std::byte> memory(tensor.data + extent.begin,
                                            extent.size());
    const std::byte* bytes = nullptr;
    MEMPLAN_TRY(Fetch(memory, bytes));
    std::byte* const copy = CopyOf(memory.data());
    changed = nullptr;
    ByteRuns(tensor).ForEach([&](ByteRange run) {
      const int64_t at = Reconcile(bytes, copy, run);
      if (changed == nullptr && at < run.end) changed = &memory[at];
    });
    return {};
  }

  // Of the device and of the copy.
  Status Fill(std::span<std::byte> range, std::byte value) {
    std::memset(CopyOf(range.data()), static_cast<int>(value), range.size());
    return device_.Fill(range, value);
  }

 private:
  std::byte* CopyOf(const std::byte* address) {
    auto& [begin, copy] = *std::prev(copies_.upper_bound(address));
    return copy.data() + (address - begin);
  }

  // `bytes` is then the range's contents, readable here until the next call.
  Status Fetch(std::span<const std::byte> range, const std::byte*& bytes) {
    bytes = range.data();
    if (device_.is_host()) return {};
    staged_.resize(std::max(staged_.size(), range.size()));
    bytes = staged_.data();
    return device_.Copy(range, staged_.data());
  }

  Device& device_;
  // By where the covered memory begins.
  std::map<const std::byte*, std::vector<std::byte>> copies_;
  std::vector<std::byte> staged_;
};

// Memory that a plan's buffers lie in.
struct MemoryRegion {
  std::string name;
  std::span<const std::byte> memory;
  Space space = Space::kArena;
  uint32_t pool = 0;
};

std::vector<MemoryRegion> RegionsOf(const Session& session) {
  const Program& program = session.program();
  std::vector<MemoryRegion> regions;
  for (uint32_t i = 0; i < session.pools().size(); ++i) {
    regions.push_back(
        {session.pools().size() == 1 ? "the arena" : Format("arena {0}", i),
         session.pools()[i], Space::kArena, i});
  }
  regions.push_back({"the state", session.state(), Space::kState});
  for (uint32_t i = 0; i < program.buffers.size(); ++i) {
    const fb::Buffer& buffer = program.buffers[i];
    if (buffer.space() != Space::kCaller) continue;
    regions.push_back({Format("input '{0}'", session.names().Buffer(i)),
                       session.external()[buffer.pool()], Space::kCaller});
  }
  return regions;
}

bool Encloses(std::span<const std::byte> memory, const std::byte* address) {
  return std::less_equal<>()(memory.data(), address) &&
         std::less<>()(address, memory.data() + memory.size());
}

// Null for the workspace and for a device's copy of the weights.
const MemoryRegion* RegionIn(std::span<const std::byte> allocation,
                             std::span<const MemoryRegion> regions) {
  const auto found =
      std::ranges::find_if(regions, [&](const MemoryRegion& each) {
        return Encloses(allocation, each.memory.data());
      });
  return found == regions.end() ? nullptr : &*found;
}

// A byte that changed when no step should have changed it.
struct Stray {
  const std::byte* address = nullptr;
  std::optional<uint32_t> step;
};

// Comparing all memory after every step would cost steps times arena. But a
// stray write stays visible until its bytes are next written, so it is enough
// to compare bytes just before that, and everything at the end. A second run
// then looks at the few bytes found after every step.
class WriteWatcher final : public Observer {
 public:
  // Adds to `strays` if there are none yet, and otherwise finds their steps.
  WriteWatcher(const Session& session, std::span<const ObservedValue> values,
               std::vector<Stray>& strays)
      : session_(session),
        shadow_(session.device()),
        reaper_(session, session.program(), values,
                [this](std::span<std::byte> bytes) { return Wipe(bytes); }),
        strays_(strays),
        blaming_(!strays.empty()) {}

  Status Cover(std::span<const std::byte> memory) {
    covered_.push_back(memory);
    return shadow_.Cover(memory);
  }

  Status Before(const Call& call) noexcept override {
    for (const TensorRef& operand : call.operands) {
      if (!Writes(operand.access) || operand.data == nullptr) continue;
      const std::byte* changed = nullptr;
      MEMPLAN_TRY(shadow_.Check(operand, changed));
      Note(changed);
    }
    unfinished_ = call;
    return {};
  }

  Status After(const Call& call) noexcept override {
    MEMPLAN_TRY(session_.backend().Finish());
    MEMPLAN_TRY(Settle(call));
    return reaper_.After(call);
  }

  Status Finish() {
    // A step that failed may have written its results, or anything else.
    if (unfinished_) MEMPLAN_TRY(Settle(Call(*unfinished_)));
    for (const std::span<const std::byte> memory : covered_) {
      MEMPLAN_TRY(CheckRange(memory));
    }
    return {};
  }

 private:
  // Each costs the second run a read after every step.
  static constexpr size_t kMaxStrays = 8;

  void Note(const std::byte* changed) {
    if (changed != nullptr && !blaming_ && strays_.size() < kMaxStrays) {
      strays_.push_back({changed});
    }
  }

  Status CheckRange(std::span<const std::byte> range) {
    const std::byte* changed = nullptr;
    MEMPLAN_TRY(shadow_.Check(range, changed));
    Note(changed);
    return {};
  }

  // Or a stray zero would not show on a dead zero.
  Status Wipe(std::span<std::byte> dead) {
    MEMPLAN_TRY(CheckRange(dead));
    return shadow_.Fill(dead, kUntouched);
  }

  Status Settle(const Call& call) {
    unfinished_.reset();
    for (const TensorRef& operand : call.operands) {
      if (!Writes(operand.access) || operand.data == nullptr) continue;
      const std::byte* expected_change = nullptr;
      MEMPLAN_TRY(shadow_.Check(operand, expected_change));
    }
    if (!blaming_) return {};
    for (Stray& stray : strays_) {
      if (stray.step) continue;
      const std::byte* changed = nullptr;
      MEMPLAN_TRY(shadow_.Check(std::span(stray.address, 1), changed));
      if (changed != nullptr) stray.step = call.step;
    }
    return {};
  }

  const Session& session_;
  Shadow shadow_;
  Reaper reaper_;
  std::vector<Stray>& strays_;
  bool blaming_;
  std::vector<std::span<const std::byte>> covered_;
  // Its operands are the executor's, which a failed run leaves as they were.
  std::optional<Call> unfinished_;
};

Status WatchOneRun(Session& session, const MarginDevice& device,
                   std::span<const MemoryRegion> regions,
                   WriteWatcher& watcher) {
  for (const std::span<std::byte> allocation : device.allocations()) {
    const bool whole = RegionIn(allocation, regions) != nullptr;
    for (const std::span<std::byte> margin :
         {allocation.first(MarginDevice::kMarginBytes),
          allocation.last(MarginDevice::kMarginBytes)}) {
      MEMPLAN_TRY(session.device().Fill(margin, kUntouched));
      if (!whole) MEMPLAN_TRY(watcher.Cover(margin));
    }
    if (whole) MEMPLAN_TRY(watcher.Cover(allocation));
  }
  // Other failures are for the other runs to report: a stray write may be why.
  // But after a failure among several ranks, there are no other runs.
  const Status status = session.Run(&watcher);
  if (status.code == Code::kBackendFailed ||
      (!status.ok() && session.options().peers != nullptr))
    return status;
  return watcher.Finish();
}

// Whose byte `at` of the region was during the step, as the end of a
// sentence.
std::string DescribeOwner(const Session& session, std::span<const Life> lives,
                          const MemoryRegion& region, int64_t at,
                          uint32_t step) {
  const auto holds = [&](uint32_t index) {
    const fb::Buffer& buffer = session.program().buffers[index];
    return buffer.space() == region.space && buffer.pool() == region.pool &&
           buffer.offset() <= at && at < buffer.offset() + buffer.size();
  };
  if (region.space == Space::kCaller) return "";
  if (region.space == Space::kState) {
    for (uint32_t i = 0; i < session.program().buffers.size(); ++i) {
      if (holds(i)) return Format(", in '{0}'", session.names().Buffer(i));
    }
  }
  for (const Life& life : lives) {
    if (life.begin <= step && step < life.end && holds(life.buffer)) {
      return Format(", in the live buffer '{0}'",
                    session.names().Buffer(life.buffer));
    }
  }
  return ", where no buffer is live";
}

std::string DescribePlace(const Session& session, std::span<const Life> lives,
                          const MemoryRegion* region, const Stray& stray) {
  if (region == nullptr) return "beside the workspace or the weights";
  const int64_t at = stray.address - region->memory.data();
  const int64_t size = std::ssize(region->memory);
  const std::string place = Format("at byte {0} of {1}", at, region->name);
  if (at < 0) return place + ", before its start";
  if (at >= size) return Format("{0}, which ends at {1}", place, size);
  if (!stray.step) return place;
  return place + DescribeOwner(session, lives, *region, at, *stray.step);
}

// By buffer, the lives of others that lie on its bytes during its own life.
using Clashes = std::multimap<uint32_t, const Life*>;

Clashes FindClashes(const Session& session, std::span<const Life> lives) {
  Clashes clashes;
  std::vector<AddressMap<const Life*>> owners(session.pools().size());
  for (const Life& life : lives) {
    const fb::Buffer& buffer = session.program().buffers[life.buffer];
    const ByteRange bytes{buffer.offset(), buffer.offset() + buffer.size()};
    owners[buffer.pool()].ForEach(bytes, [&](const Life* owner, ByteRange) {
      if (owner->end <= life.begin) return;
      clashes.emplace(life.buffer, owner);
      clashes.emplace(owner->buffer, &life);
    });
    owners[buffer.pool()].Claim(bytes, &life);
  }
  return clashes;
}

}  // namespace

llvm::Error FindStrayWrites(Session& session, const MarginDevice& device,
                            llvm::function_ref<llvm::Error()> prepare,
                            std::span<const ObservedValue> values,
                            std::span<const Life> lives, Findings& findings) {
  const std::vector<MemoryRegion> regions = RegionsOf(session);
  std::vector<Stray> strays;
  const auto watch = [&]() -> llvm::Error {
    MEMPLAN_RETURN_IF_ERROR(prepare());
    WriteWatcher watcher(session, values, strays);
    return ToError(WatchOneRun(session, device, regions, watcher),
                   &session.names());
  };
  MEMPLAN_RETURN_IF_ERROR(watch());
  MEMPLAN_ASSIGN_OR_RETURN(const bool again,
                           OnAnyRank(session.options().peers, !strays.empty()));
  if (!again) return llvm::Error::success();
  MEMPLAN_RETURN_IF_ERROR(watch());

  // Each step is reported once, with the lowest byte that it reached.
  std::ranges::sort(strays, {}, &Stray::address);
  std::map<std::optional<uint32_t>, const Stray*> by_step;
  for (const Stray& stray : strays) by_step.emplace(stray.step, &stray);
  for (const auto& [step, stray] : by_step) {
    const MemoryRegion* region = nullptr;
    for (const std::span<std::byte> allocation : device.allocations()) {
      if (Encloses(allocation, stray->address)) {
        region = RegionIn(allocation, regions);
      }
    }
    findings.Add("{0} wrote outside its results, {1}{2}",
                 step ? session.names().Step(*step) : "a step",
                 DescribePlace(session, lives, region, *stray),
                 step ? "" : "; it did not in a second run, so is not known");
  }
  return llvm::Error::success();
}

void FindUntimelyWrites(const Session& session, std::span<const Life> lives,
                        std::span<const StepTime> steps_run,
                        Findings& findings) {
  const Program& program = session.program();
  const Names& names = session.names();
  const Clashes clashes = FindClashes(session, lives);
  for (const StepTime& run : steps_run) {
    if (findings.full()) return;
    for (const fb::Operand& operand :
         program.OperandsOf(program.steps[run.step])) {
      if (!Writes(operand.access())) continue;
      const uint32_t buffer = program.BufferOf(operand);
      const auto [first, last] = clashes.equal_range(buffer);
      for (auto clash = first; clash != last; ++clash) {
        const Life& other = *clash->second;
        if (run.step < other.begin || run.step >= other.end) continue;
        findings.Add(
            "{0} wrote '{1}' while its bytes belonged to '{2}', which is live "
            "over steps [{3}, {4})",
            names.Step(run.step), names.Buffer(buffer),
            names.Buffer(other.buffer), other.begin, other.end);
      }
    }
  }
}

}  // namespace memplan
