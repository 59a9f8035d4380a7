#include "runtime/reference/runs.h"

#include <bit>
#include <cstdlib>

namespace memplan::reference {

Runs::Runs(std::span<const TensorRef> operands) : operands_(operands) {
  const TensorRef& y = operands.back();
  size_t inner = 0;
  ptrdiff_t least_step = PTRDIFF_MAX;
  for (size_t axis = 0; axis < y.rank(); ++axis) {
    if (y.shape[axis] == 1) continue;
    outer_axes_ |= 1U << axis;
    place_[axis] = 0;
    const ptrdiff_t step = std::abs(static_cast<ptrdiff_t>(y.strides[axis]));
    if (step >= least_step) continue;
    least_step = step;
    inner = axis;
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    widths_[i] = static_cast<ptrdiff_t>(ElementBytes(operands[i].dtype));
    run_.data[i] = operands[i].data;
    run_.steps[i] =
        outer_axes_ == 0
            ? 0
            : static_cast<ptrdiff_t>(operands[i].strides[inner]) * widths_[i];
  }
  for (uint32_t untried = outer_axes_; untried != 0;) {
    const size_t axis = std::bit_width(untried) - 1;
    untried ^= 1U << axis;
    if (Absorb(axis)) untried = outer_axes_ ^= 1U << axis;
  }
}

bool Runs::Absorb(size_t axis) {
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (static_cast<ptrdiff_t>(operands_[i].strides[axis]) * widths_[i] !=
        run_.steps[i] * run_.count) {
      return false;
    }
  }
  run_.count *= static_cast<ptrdiff_t>(operands_.back().shape[axis]);
  return true;
}

bool Runs::Advance() {
  for (uint32_t untried = outer_axes_; untried != 0;) {
    const size_t axis = std::bit_width(untried) - 1;
    untried ^= 1U << axis;
    const bool wraps = place_[axis] + 1 == operands_.back().shape[axis];
    const ptrdiff_t moved = wraps ? -place_[axis] : 1;
    place_[axis] += moved;
    for (size_t i = 0; i < operands_.size(); ++i) {
      run_.data[i] += moved * widths_[i] *
                      static_cast<ptrdiff_t>(operands_[i].strides[axis]);
    }
    if (!wraps) return true;
  }
  return false;
}

}  // namespace memplan::reference
