#include "planner/transform/fuse/sequence.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "planner/ir/relocation.h"

namespace memplan::fuse {
namespace {

Tensor WithoutAxes(Tensor x) {
  x.shape.clear();
  x.strides.clear();
  return x;
}

// Splits the axes of `view` that run across several of `from`.
Tensor SplitLike(const Tensor& view, const Tensor& from) {
  Dims bounds = from.strides;
  std::ranges::sort(bounds, std::greater<>());
  Tensor split = WithoutAxes(view);
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    int64_t extent = view.shape[axis];
    const int64_t stride = view.strides[axis];
    for (const int64_t bound : bounds) {
      if (stride <= 0 || bound <= stride || bound % stride != 0) continue;
      const int64_t inner = bound / stride;
      if (inner >= extent || extent % inner != 0) continue;
      split = Extended(std::move(split), extent / inner, bound);
      extent = inner;
    }
    split = Extended(std::move(split), extent, stride);
  }
  return split;
}

}  // namespace

Tensor Sequence(const Tensor& x) {
  Tensor merged = WithoutAxes(x);
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t extent = x.shape[axis];
    const int64_t stride = x.strides[axis];
    if (extent == 1) continue;
    if (merged.rank() > 0 && merged.strides.back() == extent * stride) {
      merged.shape.back() *= extent;
      merged.strides.back() = stride;
    } else {
      merged = Extended(std::move(merged), extent, stride);
    }
  }
  return merged;
}

std::optional<Tensor> Corresponding(const Tensor& view, const Tensor& from,
                                    const Tensor& to) {
  if (view.dtype != from.dtype) return std::nullopt;
  // Offsets count elements, so the type and terms of `to` can be put aside.
  Tensor target = to;
  target.dtype = from.dtype;
  target.terms.clear();
  const Relocation relocation(from, target);
  std::optional<Tensor> moved = relocation.Apply(view);
  if (!moved) moved = relocation.Apply(SplitLike(Sequence(view), from));
  if (!moved) return std::nullopt;
  moved->dtype = to.dtype;
  moved->terms = to.terms;
  return Sequence(*moved);
}

std::optional<Runs> CutIntoRuns(const Tensor& sequence, int64_t length) {
  if (length == 1) return Runs{sequence};
  if (sequence.rank() == 0 || sequence.shape.back() % length != 0) {
    return std::nullopt;
  }
  const size_t last = sequence.rank() - 1;
  return Runs{
      Sequence(Slice(sequence, last, 0, sequence.shape[last] / length, length)),
      sequence.strides[last]};
}

std::optional<Tensor> OnePerRun(const Tensor& sequence, int64_t length) {
  std::optional<Runs> runs = CutIntoRuns(sequence, length);
  if (!runs || runs->stride != 0) return std::nullopt;
  return std::move(runs->starts);
}

Tensor Extended(Tensor x, int64_t extent, int64_t stride) {
  x.shape.push_back(extent);
  x.strides.push_back(stride);
  return x;
}

bool IsUniform(const Tensor& sequence) {
  return sequence.rank() == 0 ||
         (sequence.rank() == 1 && sequence.strides[0] == 0);
}

}  // namespace memplan::fuse
