#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Takes the graph's order as the meaning of the model: gives every operand the
// version that it finds, and every loop its carried operands. A later transform
// keeps these, which lets the verifier see when it has changed that meaning.
Graph NumberVersions(Graph graph);

// The reverse, for the transforms that change which values there are.
Graph ForgetVersions(Graph graph);

// Gives a new storage to each value that the model writes over the whole of an
// earlier one, as `x += y` does. Fusion, tiling and recomputation can then tell
// the two apart, and RunInPlace joins them again. Runs before NumberVersions.
Graph SplitOverwrites(Graph graph);

}  // namespace memplan
