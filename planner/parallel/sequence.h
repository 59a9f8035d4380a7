// A whole sequence in one call, which context-parallel ranks share in a ring.
#pragma once

#include "planner/models/layers.h"

namespace memplan::hf {

Tokens SequenceTokens(const Recipe& recipe);

// How ports divide it.
fb::SplitKind SequenceSplit(const Recipe& recipe);

// Of this rank's tokens, as [tokens, 1].
Tensor SequencePositions(Pass& pass);

// Where a position lies when the ranks' tokens follow one another.
int64_t PlaceInRing(const Pass& pass, int64_t position);

// Leaves nodes for ExpandRings. Borrows the pass.
Attend AttendInRing(Pass& pass);

}  // namespace memplan::hf
