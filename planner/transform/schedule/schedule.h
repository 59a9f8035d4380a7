#pragma once

#include <cstdint>

#include "planner/transform/rewrite.h"

namespace memplan {

// Moves nodes to lower the peaks of LiveBytes, and never raises the highest.
// Each storage's writes keep their order and its reads stay between them, so
// versions remain true, numbered or not. Opaque nodes keep their order too.
// Nothing crosses an event, a change of stream or the edge of a region, though
// a region moves as a whole.
Rewritten Reorder(Graph graph, int64_t alignment);

// Lays each result on a dying operand wherever FindInPlaceAliases allows it.
// The graph's versions must be numbered, and stay true to the source: those of
// the result continue from the one that its step reads. This is the last
// transform, since a merged storage ties its values to their order.
Rewritten RunInPlace(Graph graph);

}  // namespace memplan
