#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Makes one kChain of connected elementwise steps, casts and constant fills
// that have one iteration space. The results stay the same to the bit.
Rewritten FuseChains(Graph graph, const Goal& goal);

}  // namespace memplan
