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

// Of a kAttention without a mask that ExpandRings is to expand. A query sees
// `window` keys up to its own, or all up to it if that is 0. Keys and values
// are contiguous with the sequence outermost.
Attributes RingAttention(double scale, int64_t window);

// Replaces those nodes, and the kAttentionBackward nodes with such attributes.
// In a ring of one they only get their masks. Runs before JoinStreams.
Graph ExpandRings(Graph graph, const Ring& ring, uint8_t stream);

}  // namespace memplan
