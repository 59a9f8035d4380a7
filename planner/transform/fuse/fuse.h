#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Makes a kAttention of each softmax between two matrix products, with its
// scales, masks and guards. Keys and values that were copied once for each head
// become grouped heads, also for a kAttention that the graph already has.
Rewritten FuseAttention(Graph graph, const Goal& goal);

// Makes a kNorm of each RMS or layer norm that is written out in steps, with
// the casts, weight and bias around it. Only the result is rounded.
Rewritten FuseNorms(Graph graph, const Goal& goal);

// Makes one kChain of connected elementwise steps, casts and constant fills
// that have one iteration space. The results stay the same to the bit.
Rewritten FuseChains(Graph graph, const Goal& goal);

}  // namespace memplan
