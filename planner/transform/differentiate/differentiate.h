// Reverse-mode differentiation.
//
// Among ranks, the function is the sum of what each rank's seeds stand for. So
// the gradient of a value that several ranks hold is the sum of theirs, an
// all-reduce is its own derivative, as is an all-to-all, and all-gather and
// reduce-scatter are each other's.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

struct Derivative {
  std::vector<Node> nodes;
  // For each of the variables, a storage of its own with the same layout.
  std::map<StorageId, StorageId> gradients;
};

// Each of `forward` writes whole storages that nothing else writes, and names
// whole ones where it depends on `variables`. `seed` has the layout of `result`
// and holds its gradient. Norms and attention get the extra results that their
// backward forms need. Throws Unsupported for a node without a rule: there are
// rules for what decoders are made of.
Derivative Differentiate(Graph& graph, std::span<Node> forward,
                         std::span<const StorageId> variables, StorageId result,
                         StorageId seed);

}  // namespace memplan
