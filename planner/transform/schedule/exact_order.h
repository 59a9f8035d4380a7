#pragma once

#include <cstdint>

#include "planner/transform/schedule/task_order.h"

namespace memplan {

inline constexpr int64_t kMaxExactTasks = 64;

// Gives the tasks at [begin, end) the order with the lowest peak, by a search
// over the sets of them that can have run. Each task tried is taken from
// `work`; if that runs out, the best order so far stands. Returns whether the
// peak fell.
bool OrderExactly(TaskOrder& order, int64_t begin, int64_t end, int64_t& work);

}  // namespace memplan
