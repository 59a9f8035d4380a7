// Replacing groups of nodes, where that is needed and costs no memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/transform/fuse/flow.h"
#include "planner/transform/rewrite.h"

namespace memplan::fuse {

// One group of nodes, and those that do its work instead.
struct Site {
  // The node whose place, stream and origin `fused` take.
  uint32_t last = 0;
  // Earlier nodes that go with it.
  NodeList replaced;
  // Earlier nodes that go if nothing else reads them.
  NodeList bypassed;
  std::vector<Node> fused;
  // The numbers in weights that it relies on.
  std::vector<std::string> fixed;

  // Whether `nodes` are read only by `last` and the replaced nodes.
  bool Encloses(const Flow& flow, llvm::ArrayRef<uint32_t> nodes) const;
};

// Looks for a site around one node. It may add storages to the graph, and need
// not avoid the nodes that are `taken` by other sites, but loses to them.
using SiteFinder = llvm::function_ref<std::optional<Site>(
    Graph& graph, const Flow& flow, uint32_t index,
    const std::vector<bool>& taken)>;

// Tries each node, from the last to the first. Keeps the sites that span a node
// above the goal, unless the most bytes live in that span would rise.
Rewritten FuseSites(Graph graph, const Goal& goal, SiteFinder find);

}  // namespace memplan::fuse
