#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Gives a new storage to each value that the model writes over the whole of an
// earlier one, as `x += y` does. Fusion, tiling and recomputation can then tell
// the two apart, and RunInPlace joins them again. Runs before NumberVersions.
Graph SplitOverwrites(Graph graph);

}  // namespace memplan
