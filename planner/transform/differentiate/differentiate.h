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

// `seed` has the layout of `result` and holds its gradient. Nodes may read and
// write parts of storages. `forward` changes in two ways: norms and attention
// get the extra results that their backward forms need, and a value that is
// wholly overwritten moves to a storage of its own. A variable on which the
// result does not depend gets zeros.
//
// Throws Refusal for a node without a rule (there are rules for what decoders
// are made of), or whose gradient needs a part that has been overwritten.
Derivative Differentiate(Graph& graph, std::span<Node> forward,
                         std::span<const StorageId> variables, StorageId result,
                         StorageId seed);

}  // namespace memplan
