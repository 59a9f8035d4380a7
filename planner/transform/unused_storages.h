#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Removes the storages that no node or port names, and renumbers the others.
Graph DropUnusedStorages(Graph graph);

// Adds a weight without bytes, named `fact`, which is never dropped. Names are
// part of a weights file's layout, so the plan takes no file that lacks it.
void TieToWeights(const std::string& fact, Graph& graph);

}  // namespace memplan
