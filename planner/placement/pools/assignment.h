// Which buffers go into which kind of memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "planner/placement/pools/packer.h"
#include "planner/placement/pools/split.h"

namespace memplan {

// Bytes times uses, each up to 2^60.
using Worth = __int128;

// The arenas of each pool.
using PoolLayout = std::vector<Arenas>;

// Pools are numbered from the fastest. The last takes what the others leave.
struct AssignmentProblem {
  const Problem& problem;
  // One for each buffer, or empty if all are used equally.
  std::span<const int64_t> uses;
  // All but the last have a capacity.
  std::vector<Room> rooms;
  // For each pool, the buffers that must be in it.
  std::vector<Ids> bound;
  // Those that may be in any. None is pinned.
  Ids free;

  size_t last() const { return rooms.size() - 1; }
  int64_t UsesOf(uint32_t id) const { return uses.empty() ? 1 : uses[id]; }
  Worth WorthOf(uint32_t id) const {
    return Worth{NeededBytes(problem.buffers[id])} * UsesOf(id);
  }
  Worth WorthOf(const Ids& ids) const {
    Worth worth = 0;
    for (const uint32_t id : ids) worth += WorthOf(id);
    return worth;
  }
  // Of the pools from `first` on together; nothing if the last has none.
  std::optional<int64_t> CapacityFrom(size_t first) const {
    if (!rooms.back().capacity_bytes) return std::nullopt;
    // No problem needs more.
    constexpr int64_t kPlenty = int64_t{1} << 61;
    int64_t bytes = 0;
    for (size_t pool = first; pool < rooms.size(); ++pool) {
      bytes = std::min(bytes + *rooms[pool].capacity_bytes, kPlenty);
    }
    return bytes;
  }
};

enum class FillAim : uint8_t {
  kWorth,
  // Leave no more than the slower pools can hold.
  kRelief,
};

// The arenas of a pool that is not the last: its bound buffers, and those of
// `free` that greedy choices bring in. Near-linear.
Arenas FillPool(Packer& packer, const AssignmentProblem& assignment,
                size_t pool, const Ids& free, FillAim aim);

struct ExactAssignment {
  // Within every capacity.
  std::optional<PoolLayout> best;
  // Every assignment was either beaten or proved not to fit.
  bool complete = true;
};

// The most worth in the first pool, if that is at least `least_worth`, such
// that the rest fits; then the most of that rest in the second, and so on.
// Exponential, and ended by a share of the work.
ExactAssignment AssignExactly(Packer& packer,
                              const AssignmentProblem& assignment,
                              Worth least_worth);

}  // namespace memplan
