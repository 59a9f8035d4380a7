#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Lays each result on a dying operand wherever FindInPlaceAliases allows it.
// The graph's versions must be numbered, and stay true to the source: those of
// the result continue from the one that its step reads. This is the last
// transform, since a merged storage ties its values to their order.
Rewritten RunInPlace(Graph graph);

}  // namespace memplan
