#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/placement/problem.h"

namespace memplan {

// Where a node lies among the regions. A kElse or kEnd counts as within its
// region, and a kLoop or kIf as outside it.
struct Nesting {
  // The kLoop or kIf of the innermost region.
  std::optional<uint32_t> opener;
  // The innermost loop body or arm, or else all nodes.
  Lifetime body;
  // Nothing from here on runs before the node does: one past the outermost loop
  // around it, or past itself.
  int64_t horizon = 0;
};

std::vector<Nesting> FindNesting(const std::vector<Node>& nodes);

}  // namespace memplan
