// Finds the loops in a long list of nodes that repeat with their views moved.
#pragma once

#include <map>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan::stream {

// It leaves room for the regions around these.
inline constexpr size_t kDeepestRowLoops = 6;

// Nodes that no loop's edge may part.
using Phrase = std::vector<Node>;

// Borrows the graph, to which it adds the loops' indices. Its loops must not
// come to lie within one another, except as it nests them itself.
class LoopRoller {
 public:
  explicit LoopRoller(Graph& graph) : graph_(graph) {}

  // The same work in fewer phrases, among them some that open and close loops.
  // Nodes of one origin and primitive differ at most in their operands and
  // pads.
  std::vector<Phrase> Roll(std::vector<Phrase> phrases, size_t depth = 1);

  // Nothing once a plan could hold no more. Depth 0 is left for the caller.
  std::optional<VariableId> IndexOver(size_t depth, int64_t count);

 private:
  Graph& graph_;
  std::map<std::pair<size_t, int64_t>, VariableId> indices_;
};

// The markers of a loop around nodes like `like`.
Node LoopBegin(VariableId index, const Node& like);
Node LoopEnd(const Node& like);

}  // namespace memplan::stream
