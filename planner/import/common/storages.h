#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Drops the storages that the graph's one entry point does not use, makes the
// names of the others distinct, and refuses a total size that overflows.
void TidyStorages(Graph& graph);

}  // namespace memplan
