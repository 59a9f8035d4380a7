// The axes along which a primitive's work can be divided.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

struct WorkAxis {
  // In units that cannot be divided. An operand may have several elements in
  // each, as grouped attention has several query heads for one of keys.
  int64_t extent = 1;
  // For each operand, its axis; none if every slice needs all of it.
  llvm::SmallVector<std::optional<uint8_t>, 6> of_operand;
  // The slices' results add up to the node's, which is its last operand.
  bool summed = false;
  // The node takes any number of leading axes, so the outer part of this one
  // can become another.
  bool splittable = false;
  // `extent` is the node's `groups`.
  bool counts_groups = false;
  // A thinner slice leaves the kernel waiting for the operands needed whole.
  int64_t efficient_extent = 1;
  // It takes in all the axes before it, as rows do a batch and its sequence.
  bool folded = false;
};

// The operand as the axis sees it: the same elements, in the same rank.
Tensor OperandAlong(const Node& node, const WorkAxis& axis, size_t operand);

// Those of extent 2 or more. None for an opaque or control node.
std::vector<WorkAxis> WorkAxes(const Node& node);

}  // namespace memplan
