// Turns a pipeline into nodes.
#pragma once

#include "planner/transform/stream/loops.h"
#include "planner/transform/stream/pipeline.h"

namespace memplan::stream {

// Adds the buffers to `graph` and appends the nodes to `out`. A takeover's
// result is then in its input's storage, from the start.
void WritePipeline(const Rows& rows, const Pipeline& pipeline, Graph& graph,
                   LoopRoller& loops, std::vector<Node>& out);

// For the copies that move rows on that node's behalf.
OriginId AddMoveOrigin(const Node& like, Graph& graph);

// Gives each of the nodes an origin that no other has, if need be a copy.
// `users` counts the nodes of each origin, in the whole graph.
void SeparateOrigins(llvm::MutableArrayRef<Node> nodes,
                     const std::vector<int64_t>& users, Graph& graph);
std::vector<int64_t> CountOriginUsers(const Graph& graph);

}  // namespace memplan::stream
