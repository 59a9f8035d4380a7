#include "planner/ir/tensor.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace memplan {

Dims ContiguousStrides(llvm::ArrayRef<int64_t> shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Tensor Permute(const Tensor& x, llvm::ArrayRef<int64_t> order) {
  assert(order.size() == x.rank());
  Tensor result = x;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    result.shape[axis] = x.shape[order[axis]];
    result.strides[axis] = x.strides[order[axis]];
  }
  return result;
}

Tensor Transpose(Tensor x, size_t first, size_t second) {
  std::swap(x.shape[first], x.shape[second]);
  std::swap(x.strides[first], x.strides[second]);
  return x;
}

Tensor Slice(Tensor x, size_t axis, int64_t start, int64_t count,
             int64_t step) {
  x.offset += start * x.strides[axis];
  x.shape[axis] = count;
  if (count > 1) x.strides[axis] *= step;
  return x;
}

Tensor Select(Tensor x, size_t axis, int64_t index) {
  x.offset += index * x.strides[axis];
  x.shape.erase(x.shape.begin() + axis);
  x.strides.erase(x.strides.begin() + axis);
  return x;
}

Tensor Select(Tensor x, size_t axis, VariableId index) {
  x.terms.push_back({index, x.strides[axis]});
  return Select(std::move(x), axis, 0);
}

Tensor Unsqueeze(Tensor x, size_t axis) {
  const int64_t stride = axis < x.rank() ? x.shape[axis] * x.strides[axis] : 1;
  x.shape.insert(x.shape.begin() + axis, 1);
  x.strides.insert(x.strides.begin() + axis, stride);
  return x;
}

std::optional<Tensor> Broadcast(const Tensor& x,
                                llvm::ArrayRef<int64_t> shape) {
  if (shape.size() < x.rank()) return std::nullopt;
  Tensor result = x;
  result.shape.assign(shape.begin(), shape.end());
  result.strides.assign(shape.size(), 0);
  const size_t added = shape.size() - x.rank();
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape[axis] == shape[added + axis]) {
      result.strides[added + axis] = x.strides[axis];
    } else if (x.shape[axis] != 1) {
      return std::nullopt;
    }
  }
  return result;
}

std::optional<Tensor> Reshape(const Tensor& x, llvm::ArrayRef<int64_t> shape) {
  const int64_t count = ElementCount(x.shape);
  if (CheckedElementCount({shape.data(), shape.size()}) != count) {
    return std::nullopt;
  }
  Tensor result = x;
  result.shape.assign(shape.begin(), shape.end());
  result.strides = ContiguousStrides(shape);
  if (count == 0) return result;

  // From the innermost axis out, each new axis takes its elements from a run
  // of evenly spaced ones, which grows by old axes while they continue it.
  size_t old_axis = x.rank();
  int64_t run = 1;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (run % shape[axis] != 0) {
      --old_axis;
      if (x.shape[old_axis] == 1) continue;
      if (run == 1) stride = x.strides[old_axis];
      if (x.strides[old_axis] != run * stride) return std::nullopt;
      run *= x.shape[old_axis];
    }
    result.strides[axis] = stride;
    stride *= shape[axis];
    run /= shape[axis];
  }
  return result;
}

int64_t DistinctCount(const Tensor& x) {
  int64_t count = 1;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides[axis] != 0) count *= x.shape[axis];
  }
  return count;
}

bool HaveEqualStrides(const Tensor& a, const Tensor& b) {
  for (size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool SameElements(const Tensor& a, const Tensor& b) {
  return a.storage == b.storage && a.terms == b.terms &&
         SameElements(a.layout(), b.layout());
}

bool MayOverlap(const Tensor& a, const Tensor& b) {
  return a.storage == b.storage &&
         (a.terms != b.terms || MayOverlap(a.layout(), b.layout()));
}

}  // namespace memplan
