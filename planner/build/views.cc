#include "planner/build/views.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

namespace memplan {

size_t WrapAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(std::max<size_t>(rank, 1));
  Require(axis >= -count && axis < count);
  return axis < 0 ? axis + count : axis;
}

Dims WrapAxes(Dims axes, size_t rank) {
  for (int64_t& axis : axes) axis = static_cast<int64_t>(WrapAxis(axis, rank));
  return axes;
}

Dims AxesFrom(size_t first, size_t rank) {
  return llvm::to_vector<4>(llvm::seq<int64_t>(std::min(first, rank), rank));
}

Dims ReducedShape(const Dims& shape, const Dims& axes, bool keep_axes) {
  Dims reduced;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (!llvm::is_contained(axes, axis)) {
      reduced.push_back(shape[axis]);
    } else if (keep_axes) {
      reduced.push_back(1);
    }
  }
  return reduced;
}

std::optional<Dims> JointShape(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return JointShape(b, a);
  Dims shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& extent = shape[a.size() - b.size() + i];
    if (extent == 1) extent = b[i];
    if (b[i] != 1 && b[i] != extent) return {};
  }
  return shape;
}

Dims WithAxis(Dims shape, size_t place, int64_t extent) {
  shape.insert(shape.begin() + place, extent);
  return shape;
}

Dims Batched(const Tensor& like, int64_t rows, int64_t columns) {
  Dims shape(like.shape.begin(), like.shape.end() - 2);
  shape.append({rows, columns});
  return shape;
}

Tensor Compact(Tensor x) {
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides[axis] == 0 && x.shape[axis] > 1) x.shape[axis] = 1;
  }
  return x;
}

Tensor Repeated(Tensor x, size_t place, llvm::ArrayRef<int64_t> extents) {
  x.shape.insert(x.shape.begin() + place, extents.begin(), extents.end());
  x.strides.insert(x.strides.begin() + place, extents.size(), 0);
  return x;
}

Tensor MoveToBack(const Tensor& x, llvm::ArrayRef<int64_t> axes) {
  Dims order;
  for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
    if (!llvm::is_contained(axes, axis)) order.push_back(axis);
  }
  order.append(axes.begin(), axes.end());
  Require(order.size() == x.rank());
  return Permute(x, order);
}

Tensor AtLeast1d(const Tensor& x) {
  return x.rank() == 0 ? Unsqueeze(x, 0) : x;
}

Tensor Reverse(const Tensor& x, size_t axis) {
  const int64_t extent = x.shape[axis];
  return extent < 2 ? x : Slice(x, axis, extent - 1, extent, -1);
}

Tensor Corner(Tensor x, const Dims& shape) {
  Require(std::ranges::equal(shape, x.shape, std::less_equal<>()));
  x.shape = shape;
  return x;
}

Tensor Diagonal(Tensor x, int64_t offset) {
  Require(x.rank() >= 2);
  const size_t row = x.rank() - 2;
  offset = std::clamp(offset, -x.shape[row], x.shape[row + 1]);
  const size_t shifted = offset < 0 ? row : row + 1;
  x = Slice(x, shifted, std::abs(offset), x.shape[shifted] - std::abs(offset));
  x.shape[row] = std::min(x.shape[row], x.shape[row + 1]);
  x.strides[row] += x.strides[row + 1];
  return Select(x, row + 1, 0);
}

Tensor SplitChannels(const Tensor& x, int64_t groups) {
  Require(x.rank() >= 2 && groups > 0);
  Dims shape = x.shape;
  shape[1] /= groups;
  shape.insert(shape.begin() + 1, groups);
  return ViewAs(x, shape);
}

std::pair<Tensor, Tensor> PairPixels(const Tensor& deep, const Tensor& wide,
                                     int64_t r, bool channels_last) {
  Require(deep.rank() >= 3 && wide.rank() == deep.rank());
  const int64_t first = std::ssize(deep.shape) - 3;
  const int64_t c = wide.shape[first];
  const int64_t h = deep.shape[first + 1];
  const int64_t w = deep.shape[first + 2];
  const auto split = [&](const Tensor& x, const Dims& last) {
    Dims shape(deep.shape.begin(), deep.shape.begin() + first);
    shape.append(last);
    return ViewAs(x, shape);
  };
  // The first of the two axes of extent r.
  const int64_t block = channels_last ? first : first + 1;
  const Tensor blocks =
      split(deep, channels_last ? Dims{r, r, c, h, w} : Dims{c, r, r, h, w});
  return {MoveToBack(blocks, {first + 3, block, first + 4, block + 1}),
          split(wide, {c, h, r, w, r})};
}

Places Indexed(const Tensor& x,
               const std::vector<std::optional<Tensor>>& indices) {
  Require(indices.size() <= x.rank());
  Dims axes;
  Dims common;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (!indices[axis]) continue;
    axes.push_back(static_cast<int64_t>(axis));
    common = Must(JointShape(common, indices[axis]->shape));
  }
  Require(!axes.empty());
  const bool adjacent = axes.back() - axes.front() + 1 == std::ssize(axes);
  const int64_t at = adjacent ? axes.front() : 0;

  Places places{Repeated(MoveToBack(x, axes), at, common)};
  const auto shape =
      llvm::ArrayRef<int64_t>(places.table.shape).drop_back(axes.size());
  for (const int64_t axis : axes) {
    Tensor index = BroadcastTo(*indices[axis], common);
    while (at + index.rank() < shape.size()) {
      index = Unsqueeze(index, index.rank());
    }
    places.indices.push_back(BroadcastTo(index, shape));
  }
  return places;
}

Places SlicesAt(const Tensor& x, size_t axis, const Tensor& index) {
  std::vector<std::optional<Tensor>> indices(axis);
  indices.emplace_back(index);
  return Indexed(x, indices);
}

Places ElementsAt(const Tensor& x, size_t axis, const Tensor& index) {
  Require(x.rank() == index.rank());
  Dims shape = index.shape;
  shape.push_back(x.shape[axis]);
  const Tensor moved = MoveToBack(x, {static_cast<int64_t>(axis)});
  return {Corner(Repeated(moved, axis, {shape[axis]}), shape), {index}};
}

}  // namespace memplan
