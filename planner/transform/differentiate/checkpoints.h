#pragma once

#include <span>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// Gives `backward` its own copies of the forward nodes whose results are
// dropped, each just before the first node that needs it. `dropped` points
// into `forward`, in order. A storage that another node also writes is kept.
std::vector<Node> RepeatDropped(Graph& graph, std::span<const Node> forward,
                                std::span<const Node* const> dropped,
                                std::vector<Node> backward);

// Where the nodes that it has repeated came from.
std::vector<OriginId> RepeatedSites(const Graph& graph);

}  // namespace memplan
