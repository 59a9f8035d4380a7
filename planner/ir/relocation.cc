#include "planner/ir/relocation.h"

#include <algorithm>
#include <functional>

namespace memplan {

Relocation::Relocation(const Tensor& from, const Tensor& to) : to_(to) {
  llvm::SmallVector<Axis, 4> axes;
  for (size_t i = 0; i < from.rank(); ++i) {
    if (from.shape[i] > 1) {
      axes.push_back({from.shape[i], from.strides[i], to.strides[i]});
    }
  }
  std::ranges::sort(axes, std::greater<>(), &Axis::old_stride);
  for (const Axis& axis : axes) {
    if (!axes_.empty() &&
        axes_.back().new_stride == axis.extent * axis.new_stride) {
      axes_.back() = {axes_.back().extent * axis.extent, axis.old_stride,
                      axis.new_stride};
    } else {
      axes_.push_back(axis);
    }
  }
}

std::optional<Tensor> Relocation::Apply(const Tensor& view) const {
  if (ElementBytes(view.dtype) != ElementBytes(to_.dtype) ||
      !view.terms.empty()) {
    return std::nullopt;
  }
  Tensor moved = view;
  moved.storage = to_.storage;
  moved.offset = to_.offset;
  if (ElementCount(view.shape) == 0) return moved;

  // An old offset is a number with one digit an axis. The map to new offsets is
  // linear as long as no digit carries anywhere within the view.
  Tensor rest = view;
  std::ranges::fill(moved.strides, 0);
  for (const Axis& axis : axes_) {
    const int64_t start = rest.offset / axis.old_stride;
    rest.offset %= axis.old_stride;
    moved.offset += start * axis.new_stride;
    int64_t lowest = start;
    int64_t highest = start;
    for (size_t i = 0; i < view.rank(); ++i) {
      if (view.shape[i] == 1) continue;
      const int64_t digit = rest.strides[i] / axis.old_stride;
      rest.strides[i] %= axis.old_stride;
      moved.strides[i] += digit * axis.new_stride;
      (digit < 0 ? lowest : highest) += digit * (view.shape[i] - 1);
    }
    if (lowest < 0 || highest >= axis.extent) return std::nullopt;
  }
  return moved;
}

}  // namespace memplan
