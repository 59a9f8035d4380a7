#include "planner/build/padding.h"

#include <algorithm>
#include <utility>

namespace memplan {

Padding Padding::Without(const Dims& axes) const {
  size_t moved = axis;
  for (const int64_t gone : axes) {
    Require(std::cmp_not_equal(gone, axis));
    moved -= std::cmp_less(gone, axis) ? 1 : 0;
  }
  return At(moved);
}

Padding Padding::With(Dims axes) const {
  std::ranges::sort(axes);
  size_t moved = axis;
  for (const int64_t added : axes) {
    moved += std::cmp_less_equal(added, moved) ? 1 : 0;
  }
  return At(moved);
}

Padding JointPadding(llvm::ArrayRef<MaybePadded> inputs, size_t rank) {
  std::optional<Padding> joint;
  for (const auto& [shape, padding] : inputs) {
    Require(shape.size() <= rank);
    if (!padding) continue;
    const Padding own = padding->At(padding->axis + rank - shape.size());
    Require(!joint ||
            (joint->axis == own.axis && SameElements(joint->marks, own.marks)));
    joint = own;
  }
  const size_t from_end = rank - Must(joint).axis;
  for (const auto& [shape, padding] : inputs) {
    Require(padding || shape.size() < from_end ||
            shape[shape.size() - from_end] == 1);
  }
  return Must(joint);
}

}  // namespace memplan
