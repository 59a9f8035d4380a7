// Causal attention over a sequence that a ring of ranks shares.
//
// The sequence is cut into twice as many chunks as there are ranks, and member
// r of C has chunks r and 2C - 1 - r, so that all have the same work. Each step
// attends to one member's keys and values while the next one's arrive.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

struct Ring {
  uint32_t communicator = 0;
  // This rank's number in it.
  VariableId member{};
  // Element i - 1 is 1 if step i's block has come round the end of the ring,
  // that is if i > member, and else 0. With these all members share a program.
  std::vector<VariableId> wrapped;
};

// Replaces the attention steps, forward and backward, that were built with a
// `ring_window` and no mask. A query sees that many keys up to its own, or all
// up to it if that is 0. Keys and values are contiguous with the sequence
// outermost. In a ring of one the steps only get their masks. Runs before
// JoinStreams.
Graph ExpandRings(Graph graph, const Ring& ring);

}  // namespace memplan
