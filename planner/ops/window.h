// Which part of its input a part of a convolution's result needs.
#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Positions [begin, end) along one spatial axis.
struct RowRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t count() const { return end - begin; }
};

struct NeededRows {
  // Of the input. The count is not positive if the windows see only padding.
  RowRange rows;
  // How far the windows reach beyond those.
  int64_t pad_before = 0;
  int64_t pad_after = 0;
};

// For `rows` of the result along its axis `axis`, which is 2 or more. The node
// is a kConv that is not transposed.
NeededRows InputRowsOf(const Node& conv, size_t axis, RowRange rows);

}  // namespace memplan
