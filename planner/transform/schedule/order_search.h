#pragma once

#include "planner/transform/schedule/task_order.h"

namespace memplan {

// Lowers the highest peak and every local one that it can. The work is counted,
// and linear in the number of tasks.
void LowerPeaks(TaskOrder& order);

}  // namespace memplan
