#pragma once

#include "planner/parallel/mesh.h"

namespace memplan {

// Puts an all-gather's operand inside its result, and a reduce-scatter's result
// inside its operand, where that keeps the large one alive for at most one more
// node. An all-reduce is left to RunInPlace. Runs before JoinStreams.
Graph NestCollectives(Graph graph, const Mesh& mesh);

}  // namespace memplan
