#include "planner/transform/simplify/kernel_layouts.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

// What cuDNN demands, and what the wide loads of cuBLASLt and our own CUDA
// kernels want.
constexpr int64_t kVectorBytes = 16;
// cuBLASLt strides over one batch axis; the others take a call each.
constexpr int64_t kFewLibraryCalls = 16;

// The lengths of the evenly spaced runs that axes [begin, end) merge into.
// Kernels sum a run at a time, so these decide the rounding.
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

bool KeepsInnerAxis(const Tensor& before, const Tensor& after,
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

// Row-major or column-major, with any pitch: what BLAS takes.
bool IsBlasMatrix(const Tensor& x) {
  const auto has_rows_along = [&](size_t inner, size_t outer) {
    return (x.shape[inner] == 1 || x.strides[inner] == 1) &&
           (x.shape[outer] == 1 || x.strides[outer] >= x.shape[inner]);
  };
  const size_t last = x.rank() - 1;
  return has_rows_along(last, last - 1) || has_rows_along(last - 1, last);
}

// Both backends run batches that share b, and whose rows follow on, as one
// product, which is faster and rounds differently.
bool IsOneTallProduct(const Node& node, size_t operand, const Tensor& view) {
  constexpr size_t kB = 1;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (!node.operands[i].present()) continue;
    const Tensor& x = i == operand ? view : node.operands[i].tensor;
    if (i != kB && MergedExtents(x, 0, x.rank() - 1).size() > 1) return false;
    for (size_t axis = 0; i == kB && axis + 2 < x.rank(); ++axis) {
      if (x.shape[axis] > 1 && x.strides[axis] != 0) return false;
    }
  }
  return true;
}

int64_t LibraryCalls(const Tensor& x) {
  Dims batches = MergedExtents(x, 0, x.rank() - 2);
  if (!batches.empty()) batches.pop_back();
  return ElementCount(batches);
}

bool MatmulTakes(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.operands[operand].tensor;
  return IsBlasMatrix(view) == IsBlasMatrix(old) &&
         LibraryCalls(view) <= std::max(LibraryCalls(old), kFewLibraryCalls) &&
         IsOneTallProduct(node, operand, view) ==
             IsOneTallProduct(node, operand, old);
}

}  // namespace

bool HaveEqualStrides(const Tensor& a, const Tensor& b) {
  for (size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool TakesInstead(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.operands[operand].tensor;
  if (HasEffects(node.op) || node.op == Op::kWait) return false;
  switch (node.op) {
    case Op::kIf:
    case Op::kCopy:
    case Op::kFill:
      return true;
    case Op::kElementwise:
    case Op::kChain:
    case Op::kGather:
      return KeepsInnerAxis(old, view, /*may_broadcast=*/true);
    default:
      break;
  }
  if (!KeepsInnerAxis(old, view, /*may_broadcast=*/false) ||
      (HasAlignedRows(old) && !HasAlignedRows(view))) {
    return false;
  }
  switch (node.op) {
    case Op::kScan:
    case Op::kSoftmax:
    case Op::kSoftmaxBackward:
      return true;
    case Op::kReduce:
    case Op::kNorm:
    case Op::kNormBackward:
      return MergeAlike(old, view, node.attributes.axes);
    case Op::kMatmul:
      return MatmulTakes(node, operand, view);
    case Op::kAttention:
    case Op::kAttentionBackward:
      return old.rank() < 4 || IsBlasMatrix(view) || !IsBlasMatrix(old);
    case Op::kBatchNorm:
      return node.attributes.training || old.rank() < 2
                 ? HaveEqualStrides(old, view)
                 : MergeAlike(old, view, old.rank() - 2);
    default:
      // cuDNN takes only packed images, and a scatter's order follows memory.
      return HaveEqualStrides(old, view) &&
             (StartsAligned(view) || !StartsAligned(old));
  }
}

}  // namespace memplan
