#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Makes a kAttention of each softmax between two matrix products, with its
// scales, masks and guards. Keys and values that were copied once for each head
// become grouped heads, also for a kAttention that the graph already has.
Rewritten FuseAttention(Graph graph, const Goal& goal);

}  // namespace memplan
