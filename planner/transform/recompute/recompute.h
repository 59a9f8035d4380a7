#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Drops values that lie idle where more than the goal is live, and computes
// them again, to the same bits, just before they are next used. It seeks the
// least arithmetic that reaches the goal or, failing that, the lowest peak, and
// never adds more than `max_added_flops` as CountFlops counts them. A graph
// whose peak it cannot lower comes back as it was.
//
// Versions must not be numbered yet.
Rewritten Recompute(Graph graph, const Goal& goal, double max_added_flops);

}  // namespace memplan
