// Turns a pipeline into nodes.
#pragma once

#include "planner/transform/stream/loops.h"
#include "planner/transform/stream/pipeline.h"

namespace memplan::stream {

// Adds the buffers to `graph` and appends the nodes to `out`. A takeover's
// result moves to the start of the storage `destination`. No two of the nodes
// may have one origin.
void WritePipeline(const Rows& rows, const Pipeline& pipeline,
                   StorageId destination, Graph& graph, LoopRoller& loops,
                   std::vector<Node>& out);

// Gives each of the nodes an origin that no other has, if need be a copy.
// `users` counts the nodes of each origin, in the whole graph.
void SeparateOrigins(llvm::MutableArrayRef<Node> nodes,
                     const std::vector<int64_t>& users, Graph& graph);
std::vector<int64_t> CountOriginUsers(const Graph& graph);

}  // namespace memplan::stream
