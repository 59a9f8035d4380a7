#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Makes a kNorm of each RMS or layer norm that is written out in steps, with
// the casts, weight and bias around it. Only the result is rounded.
Rewritten FuseNorms(Graph graph, const Goal& goal);

}  // namespace memplan
