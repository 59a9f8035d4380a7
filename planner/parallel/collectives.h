#pragma once

#include <span>

#include "planner/ir/graph.h"

namespace memplan {

// Puts an all-gather's operand inside its result, and a reduce-scatter's result
// inside its operand, where that keeps the large one alive for at most one more
// node. `members` has, for each communicator, the variable that numbers this
// rank in it. An all-reduce is left to RunInPlace. Runs before JoinStreams.
Graph NestCollectives(Graph graph, std::span<const VariableId> members);

}  // namespace memplan
