#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Core ATen writes `cache[i] = row` as where(arange(n) == i, row, cache), which
// rewrites every element. This makes it a copy of the cache and a copy of the
// row into it, which FoldStateUpdates can then run in place. Runs before
// NumberVersions.
Graph SplitOneHotSelects(Graph graph);

}  // namespace memplan
