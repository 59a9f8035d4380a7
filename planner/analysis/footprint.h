// How many bytes a graph holds at each node, and which steps can run in place.
// All of it works before and after NumberVersions.
#pragma once

#include <cstdint>
#include <vector>

#include "llvm/ADT/SmallVector.h"
#include "planner/analysis/use_lists.h"
#include "planner/ir/graph.h"

namespace memplan {

// The in-place rule, for all who count bytes: whether the node may write
// `result` over that operand, provided that its storage dies there and that
// the two have, or can be given, the same strides.
bool MayOverwrite(const Graph& graph, const Node& node, uint32_t operand,
                  const Tensor& result);

// The storages whose bytes the first result of `node` could take over, if
// nothing used them after it. Each is exactly as large as the result's own.
llvm::SmallVector<StorageId, 2> Overwritable(const Graph& graph,
                                             const EntryPoint& entry,
                                             const UseLists& uses,
                                             uint32_t node);

// A node whose result can lie on a dying operand. Both index its operands.
struct InPlaceAlias {
  uint32_t node = 0;
  uint32_t operand = 0;
  uint32_t result = 0;
};

// What RunInPlace does, in the order of the nodes.
std::vector<InPlaceAlias> FindInPlaceAliases(const Graph& graph,
                                             const EntryPoint& entry,
                                             const UseLists& uses);

// The arena bytes live at each node, exactly as FindLifetimes finds them after
// RunInPlace or, unless `in_place`, in the graph as it is. Sums that would
// overflow are capped.
std::vector<int64_t> LiveBytes(const Graph& graph, const EntryPoint& entry,
                               int64_t alignment, bool in_place = true);

// Over all entry points, also those without nodes.
int64_t PeakBytes(const Graph& graph, int64_t alignment, bool in_place = true);

}  // namespace memplan
