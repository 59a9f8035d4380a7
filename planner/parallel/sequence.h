// How context-parallel and sequence-parallel ranks divide a row's tokens.
#pragma once

#include "planner/parallel/rank_builder.h"

namespace memplan {

// Pads `count` until the mesh divides it. A rank's tokens are `chunks` equal
// runs.
Tokens DivideTokens(const Mesh& mesh, int64_t count, int64_t chunks);

// A whole sequence in one call, in the chunks that rings.h describes.
Tokens SequenceTokens(const Mesh& mesh, int64_t count);
fb::SplitKind SequenceSplit(const Mesh& mesh);

// The positions of this rank's tokens in that sequence, as [tokens, 1].
Tensor SequencePositions(RankBuilder& build);

// Where a position lies when the ranks' tokens follow one another.
int64_t PlaceInRing(const RankBuilder& build, int64_t position);

}  // namespace memplan
