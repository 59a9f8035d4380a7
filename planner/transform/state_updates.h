#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Core ATen writes `cache[i] = row` as where(arange(n) == i, row, cache), which
// rewrites every element. This makes it a copy of the cache and a copy of the
// row into it, which FoldStateUpdates can then run in place. Runs before
// NumberVersions.
Graph SplitOneHotSelects(Graph graph);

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
