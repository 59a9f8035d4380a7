#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Removes the storages that no node or port names, and renumbers the others.
Graph DropUnusedStorages(Graph graph);

}  // namespace memplan
