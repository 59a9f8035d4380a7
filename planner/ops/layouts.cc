// Which layouts of their operands the kernels take.

#include <algorithm>

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

// What cuDNN demands, and what the wide loads of cuBLASLt and our own CUDA
// kernels want.
constexpr int64_t kVectorBytes = 16;

bool HasSameInnerAxis(const Tensor& before, const Tensor& after,
                      bool may_broadcast) {
  for (size_t axis = 0; axis < before.rank(); ++axis) {
    if (before.shape[axis] == 1) continue;
    const int64_t stride = after.strides[axis];
    if (stride < 0 && before.strides[axis] >= 0) return false;
    if (before.strides[axis] == 1 && stride != 1 &&
        !(may_broadcast && stride == 0)) {
      return false;
    }
  }
  return true;
}

// Whether every row starts and ends on a vector's boundary.
bool HasAlignedRows(const Tensor& x) {
  int64_t elements = x.offset;
  for (const Term& term : x.terms) elements |= term.stride;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] == 1) continue;
    elements |= x.strides[axis] == 1 ? x.shape[axis] : x.strides[axis];
  }
  return elements * ElementBytes(x.dtype) % kVectorBytes == 0;
}

bool StartsAligned(const Tensor& x) {
  return HasAlignedRows(
      {.dtype = x.dtype, .offset = x.offset, .terms = x.terms});
}

}  // namespace

Dims MergedExtents(const Tensor& x, size_t begin, size_t end) {
  Dims extents;
  int64_t outer_stride = 0;
  for (size_t axis = begin; axis < end; ++axis) {
    if (x.shape[axis] == 1) continue;
    if (!extents.empty() && outer_stride == x.shape[axis] * x.strides[axis]) {
      extents.back() *= x.shape[axis];
    } else {
      extents.push_back(x.shape[axis]);
    }
    outer_stride = x.strides[axis];
  }
  return extents;
}

bool MergeAlike(const Tensor& a, const Tensor& b, size_t last_axes) {
  const size_t begin = a.rank() - std::min(last_axes, a.rank());
  return MergedExtents(a, begin, a.rank()) == MergedExtents(b, begin, b.rank());
}

bool IsBlasMatrix(const Tensor& x) {
  const auto has_rows_along = [&](size_t inner, size_t outer) {
    return (x.shape[inner] == 1 || x.strides[inner] == 1) &&
           (x.shape[outer] == 1 || x.strides[outer] >= x.shape[inner]);
  };
  const size_t last = x.rank() - 1;
  return has_rows_along(last, last - 1) || has_rows_along(last - 1, last);
}

bool KeepsInnerAxis(const Node& node, size_t operand, const Tensor& view) {
  return HasSameInnerAxis(node.tensor(operand), view, /*may_broadcast=*/true);
}

bool KeepsRows(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  return HasSameInnerAxis(old, view, /*may_broadcast=*/false) &&
         (HasAlignedRows(view) || !HasAlignedRows(old));
}

bool KeepsReducedAxes(const Node& node, size_t operand, const Tensor& view) {
  return KeepsRows(node, operand, view) &&
         MergeAlike(node.tensor(operand), view, node.attributes.axes);
}

bool KeepsStrides(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  return KeepsRows(node, operand, view) && HaveEqualStrides(old, view) &&
         (StartsAligned(view) || !StartsAligned(old));
}

}  // namespace memplan::ops
