// Views and shapes that lowerings share. A function that cannot make its view
// throws Unsupported.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "planner/ir/refusal.h"
#include "planner/ir/tensor.h"

namespace memplan {

template <typename T>
T Must(std::optional<T> value) {
  if (!value) throw Unsupported();
  return *std::move(value);
}

// `axis` counted from the front. As in PyTorch, rank 0 accepts 0 and -1.
size_t WrapAxis(int64_t axis, size_t rank);
Dims WrapAxes(Dims axes, size_t rank);
// The axes [first, rank).
Dims AxesFrom(size_t first, size_t rank);
// What remains of a shape after a reduction over the axes.
Dims ReducedShape(const Dims& shape, const Dims& axes, bool keep_axes = true);
// The shape that both broadcast to by NumPy's rules, if there is one.
std::optional<Dims> JointShape(const Dims& a, const Dims& b);
// With one more axis, of that extent, at `place`.
Dims WithAxis(Dims shape, size_t place, int64_t extent);
// The leading axes of `like`, then two more.
Dims Batched(const Tensor& like, int64_t rows, int64_t columns);

inline Tensor ViewAs(const Tensor& x, llvm::ArrayRef<int64_t> shape) {
  return Must(Reshape(x, shape));
}
inline Tensor BroadcastTo(const Tensor& x, llvm::ArrayRef<int64_t> shape) {
  return Must(Broadcast(x, shape));
}
// The opposite of broadcasting: the axes along which `x` repeats get extent 1.
Tensor Compact(Tensor x);
// With new axes at `place`, along which it repeats.
Tensor Repeated(Tensor x, size_t place, llvm::ArrayRef<int64_t> extents);
// The axes `axes`, in that order, after all the others.
Tensor MoveToBack(const Tensor& x, llvm::ArrayRef<int64_t> axes);
// Rank 0 becomes [1], so that there is an axis to work along.
Tensor AtLeast1d(const Tensor& x);
// With the axis running backwards.
Tensor Reverse(const Tensor& x, size_t axis);
// The leading part of `x` that has the given shape.
Tensor Corner(Tensor x, const Dims& shape);
// The diagonal of the last two axes, or the one `offset` places above it.
Tensor Diagonal(Tensor x, int64_t offset);
// [N, C, ...] as [N, groups, C / groups, ...].
Tensor SplitChannels(const Tensor& x, int64_t groups);

// Views of `deep`[..., C * r * r, H, W] and `wide`[..., C, H * r, W * r] that
// pair the elements as pixel_shuffle does. With `channels_last`, C varies
// fastest along the first one's axis.
std::pair<Tensor, Tensor> PairPixels(const Tensor& deep, const Tensor& wide,
                                     int64_t r, bool channels_last = false);

// The elements that a gather reads or a scatter writes: table[P..., N1..Nk] and
// k indices of shape P.
struct Places {
  Tensor table;
  std::vector<Tensor> indices;

  const Dims& shape() const { return indices.front().shape; }
};

// x[indices] by NumPy's rules for advanced indexing, where an absent index is
// `:`. The indices broadcast together. Their shape replaces the indexed axes if
// those are adjacent, and else comes first.
Places Indexed(const Tensor& x,
               const std::vector<std::optional<Tensor>>& indices);
// As index_select: each index names a whole slice along `axis`.
Places SlicesAt(const Tensor& x, size_t axis, const Tensor& index);
// As torch.gather: each index replaces its own position along `axis`.
Places ElementsAt(const Tensor& x, size_t axis, const Tensor& index);

}  // namespace memplan
