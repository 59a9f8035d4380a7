// Places buffers one at a time into arenas of limited size.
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

}  // namespace memplan
