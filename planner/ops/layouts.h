// Which changes of layout cost a kernel neither speed nor a bit of its result.
#pragma once

#include <cstddef>

#include "planner/ir/graph.h"

namespace memplan {

// Whether the node may have `view` in place of that operand, whose shape it
// has.
bool TakesInstead(const Node& node, size_t operand, const Tensor& view);

// Of tensors of one shape. Axes of extent 1 do not count.
bool HaveEqualStrides(const Tensor& a, const Tensor& b);

}  // namespace memplan
