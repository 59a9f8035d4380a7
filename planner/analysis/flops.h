// How much arithmetic a graph does, to compare it with a rewritten one.
#pragma once

#include "planner/ir/graph.h"
#include "planner/ops/ops.h"

namespace memplan {

// Of one call of each entry point, with loops multiplied out and the dearer arm
// of each branch taken.
double CountFlops(const Graph& graph);

}  // namespace memplan
