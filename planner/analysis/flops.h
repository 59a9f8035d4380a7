// How much arithmetic a graph does, to compare it with a rewritten one.
#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Of one run of the node. A multiply-add counts 2 and any other function 1;
// copies, fills, gathers and opaque nodes count 0. A fused primitive counts as
// the steps that it stands for, so a causal attention counts its masked half.
double CountFlops(const Node& node);

// Of one call of each entry point, with loops multiplied out and the dearer arm
// of each branch taken.
double CountFlops(const Graph& graph);

}  // namespace memplan
