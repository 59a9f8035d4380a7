#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Turns a functional update of state, or of an input that the caller reads
// back, into the mutation that it stands for:
//
//   copy    cache -> t
//   scatter k     -> t         becomes    scatter k -> cache
//   copy    t     -> cache
//
// A copy stays where something still needs the old value. Runs before
// NumberVersions.
Graph FoldStateUpdates(Graph graph);

}  // namespace memplan
