// One node's work in slices, and what those take of each storage.
//
// Producer and consumer may see a storage in different shapes. They can share a
// loop if they cut it with the same period: slice i of n is then the i-th n-th
// of every period, whichever view addresses it.
//
//   storage   |0 0 1 1 2 2|0 0 1 1 2 2|
//             <- period  ->
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "planner/ir/graph.h"
#include "planner/ops/tiling.h"

namespace memplan {

// An axis, seen as `outer` equal runs. A slice takes the same part of each.
struct Slicing {
  const TileAxis* axis = nullptr;
  int64_t outer = 1;

  // What the slices share out.
  int64_t units() const { return axis->extent / outer; }
};

// In elements. Nothing if the operand's slices do not keep to any period.
std::optional<int64_t> PeriodOf(const Graph& graph, const Node& node,
                                Slicing slicing, size_t operand);

// The slicing along `axis` that could cut the operand with this period.
std::optional<Slicing> SlicingFor(const Node& node, const TileAxis& axis,
                                  size_t operand, int64_t period);

// The node for one portion. A summed one gives only its own part of the sum.
// `sliced` maps a storage to the one that holds only its current slice, if any.
Node SliceNode(const Node& node, Slicing slicing, const Portion& portion,
               const std::map<StorageId, StorageId>& sliced);

}  // namespace memplan
