// Lays out one kind of memory, in several arenas where a cap demands it.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/placement/pools/first_fit.h"
#include "planner/placement/pools/packer.h"

namespace memplan {

// One arena if one is found within the cap. Otherwise the smallest total found,
// and for that total the fewest arenas; pinned buffers are in the first. Each
// buffer must fit under the cap by itself. The total may pass the capacity.
// The search may end at any total within `goal_bytes`.
Packed PackUnderCap(Packer& packer, Ids ids, const Room& room,
                    std::optional<int64_t> goal_bytes, int64_t work);

}  // namespace memplan
