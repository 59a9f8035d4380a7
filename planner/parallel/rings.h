// Causal attention over a sequence that the context-parallel ranks share.
//
// The sequence is cut into twice as many chunks as there are ranks, and member
// r of C has chunks r and 2C - 1 - r, so that all have the same work. Each step
// attends to one member's keys and values while the next one's arrive.
#pragma once

#include "planner/parallel/mesh.h"

namespace memplan {

// Replaces the attention steps, forward and backward, that were built with a
// `ring_window` and no mask. A query sees that many keys up to its own, or all
// up to it if that is 0. With `ring_chunks` the sequence is cut into spans of
// that length instead, and a query sees no key before its own span. No mask
// takes more than a few rows. Keys and values are contiguous with the sequence
// outermost. A ring of one passes nothing on. Runs before JoinStreams.
Graph ExpandRings(Graph graph, const Mesh& mesh);

}  // namespace memplan
