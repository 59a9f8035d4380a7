// What is computed from the kept boxes of non-maximum suppression. It has as
// many rows as their bound, so the last ones may be padding. An operator runs
// on it if each row of its result comes from the same row of its inputs.
#pragma once

#include <optional>

#include "planner/build/views.h"

namespace memplan {

struct Padding {
  // An i64 for each row, which is negative if that is padding.
  Tensor marks;
  // Along which the rows lie.
  size_t axis = 0;

  Padding At(size_t other) const { return {marks, other}; }
  bool Fits(const Dims& shape) const {
    return axis < shape.size() && shape[axis] == marks.shape[0];
  }
  // These two throw Unsupported if the axis itself goes.
  Padding Without(const Dims& axes) const;
  // `axes` are places in the result.
  Padding With(Dims axes) const;
};

struct MaybePadded {
  Dims shape;
  std::optional<Padding> padding;
};

// That of a result of that rank, to which the inputs broadcast. Unsupported
// unless those that are padded agree, and the others have one row.
Padding JointPadding(llvm::ArrayRef<MaybePadded> inputs, size_t rank);

}  // namespace memplan
