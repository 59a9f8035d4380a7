// Lays out one kind of memory, in several arenas where a cap demands it.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/placement/pools/packer.h"

namespace memplan {

// What one kind of memory allows.
struct Room {
  // Of all its arenas together.
  std::optional<int64_t> capacity_bytes;
  // Of each arena. Without a cap there is only one.
  std::optional<int64_t> cap_bytes;

  bool Holds(const Arenas& arenas) const {
    return !capacity_bytes || TotalBytes(arenas) <= *capacity_bytes;
  }
};

enum class ArenaChoice : uint8_t {
  kFirst,
  // Tries every arena for every buffer.
  kLeastGrowth,
};

// Adds to `start` each buffer of `order` that there is room for, at the lowest
// free offset of an arena, and opens an arena only when none takes it. A pinned
// buffer goes into the first arena and must come before any free one. Leaves
// out the rest of `order` once the packer is overdue.
Arenas FirstFit(Packer& packer, Arenas start, const Ids& order,
                const Room& room, ArenaChoice choice = ArenaChoice::kFirst);

// One arena if one is found within the cap. Otherwise the smallest total found,
// and for that total the fewest arenas; pinned buffers are in the first. Each
// buffer must fit under the cap by itself. The total may pass the capacity.
// The search may end at any total within `goal_bytes`.
Packed PackUnderCap(Packer& packer, Ids ids, const Room& room,
                    std::optional<int64_t> goal_bytes, int64_t work);

}  // namespace memplan
