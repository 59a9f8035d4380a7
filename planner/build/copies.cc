// The builder's steps that move elements without computing.

#include <algorithm>
#include <utility>

#include "planner/build/builder.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// Along one axis, `count` elements of the result from `to` on are those of the
// input from `from` on, `step` apart.
struct Stretch {
  int64_t to = 0;
  int64_t count = 0;
  int64_t from = 0;
  int64_t step = 1;
};

// A padding that takes more copies than this stays opaque.
constexpr size_t kMaxPadCopies = 1024;

// The stretches of an axis of `extent` elements that is padded to `total`, of
// which `before` come first. The input's own stretch leads, except in a
// rotation, which is written in order as a concatenation is.
std::vector<Stretch> PadStretches(PadMode mode, int64_t extent, int64_t before,
                                  int64_t total) {
  if (mode == PadMode::kConstant) return {{before, extent}};
  Require(extent > 0);
  if (extent == 1) return {{0, total, 0, 0}};
  int64_t period = mode == PadMode::kReflect ? 2 * (extent - 1) : extent;
  if (mode == PadMode::kSymmetric) period *= 2;
  const bool rotates = mode == PadMode::kCircular && total == extent;
  std::vector<Stretch> stretches;
  for (int64_t to = 0; to < total;) {
    Require(stretches.size() < kMaxPadCopies);
    const int64_t at = to - before;
    const bool inside = at >= 0 && at < extent;
    const int64_t phase = (at % period + period) % period;
    Stretch stretch{to, extent - phase, phase, 1};
    if (mode == PadMode::kReplicate && !inside) {
      stretch =
          at < 0 ? Stretch{to, -at, 0, 0} : Stretch{to, total, extent - 1, 0};
    } else if (mode == PadMode::kReflect && !inside && phase >= extent - 1) {
      // Before the input, the first element belongs to the input's own stretch.
      stretch = {to, period - phase + (at < 0 ? 0 : 1), period - phase, -1};
    } else if (mode == PadMode::kSymmetric && phase >= extent) {
      stretch = {to, period - phase, period - phase - 1, -1};
    }
    stretch.count = std::min(stretch.count, total - to);
    stretches.insert(inside && !rotates ? stretches.begin() : stretches.end(),
                     stretch);
    to += stretch.count;
  }
  return stretches;
}

// Zeroes y[..., i, j] where j > i, without a mask. A square's upper triangle is
// blocks of side 1, 2, 4, ... along the diagonal, one strided view for each:
//
//   . 1 2 2 4
//   . . 2 2 4
//   . . . 1 4
//   . . . . 4
void ZeroAboveDiagonal(Builder& build, const Tensor& y) {
  const size_t row = y.rank() - 2;
  const size_t column = row + 1;
  const auto block = [&](int64_t top, int64_t rows, int64_t left,
                         int64_t columns) {
    return Slice(Slice(y, row, top, rows), column, left, columns);
  };
  const int64_t n = std::min(y.shape[row], y.shape[column]);
  if (n == 0) return;
  if (y.shape[column] > n) build.Fill(block(0, n, n, y.shape[column] - n), 0);
  for (int64_t side = 1; side < n; side *= 2) {
    const int64_t whole = n / (2 * side);
    if (whole > 0) {
      Tensor blocks = Unsqueeze(block(0, side, side, side), row);
      blocks.shape[row] = whole;
      blocks.strides[row] = 2 * side * (y.strides[row] + y.strides[column]);
      build.Fill(blocks, 0);
    }
    const int64_t top = 2 * side * whole;
    if (top + side < n) {
      build.Fill(block(top, side, top + side, n - top - side), 0);
    }
  }
}

void EmitIndexed(Builder& build, Op op, Operand first, const Places& places,
                 Operand last, const IndexOptions& options) {
  std::vector<Operand> operands = {std::move(first)};
  for (const Tensor& index : places.indices) operands.push_back(Read(index));
  operands.push_back(std::move(last));
  build.Emit(op,
             {.wrap_negative = options.wrap_negative,
              .accumulate = options.accumulate,
              .arguments = options.failure},
             std::move(operands));
}

}  // namespace

void Builder::Concat(llvm::ArrayRef<Tensor> parts, size_t axis,
                     const Tensor& y) {
  Require(axis < y.rank());
  if (ElementCount(y.shape) == 0) return Fill(y, 0);
  int64_t start = 0;
  for (const Tensor& x : parts) {
    if (ElementCount(x.shape) == 0) continue;
    Require(x.rank() == y.rank() && x.shape[axis] <= y.shape[axis] - start);
    Copy(x, Slice(y, axis, start, x.shape[axis]));
    start += x.shape[axis];
  }
  Require(start == y.shape[axis]);
}

void Builder::Pad(Tensor x, const Tensor& y, const PadOptions& options) {
  if (ElementCount(y.shape) == 0) return Fill(y, 0);
  const bool constant = options.mode == PadMode::kConstant;
  Dims before = options.before;
  if (constant || options.crops_first) {
    for (size_t axis = 0; axis < x.rank(); ++axis) {
      const int64_t extent = x.shape[axis];
      const int64_t front = -std::clamp<int64_t>(before[axis], -extent, 0);
      const int64_t back =
          -std::clamp<int64_t>(options.after[axis], front - extent, 0);
      x = Slice(x, axis, front, extent - front - back);
      before[axis] = std::max<int64_t>(before[axis], 0);
    }
  }
  if (constant && x.shape != y.shape) {
    if (const Tensor* value = std::get_if<Tensor>(&options.value)) {
      Copy(ViewAs(*value, {}), y);
    } else {
      Fill(y, std::get<Scalar>(options.value));
    }
    if (ElementCount(x.shape) == 0) return;
  }
  std::vector<std::pair<Tensor, Tensor>> copies = {{x, y}};
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const std::vector<Stretch> stretches =
        PadStretches(options.mode, x.shape[axis], before[axis], y.shape[axis]);
    Require(copies.size() * stretches.size() <= kMaxPadCopies);
    for (const auto& [source, target] : std::exchange(copies, {})) {
      for (const auto [to, count, from, step] : stretches) {
        copies.emplace_back(Slice(source, axis, from, count, step),
                            Slice(target, axis, to, count));
      }
    }
  }
  for (const auto& [source, target] : copies) Copy(source, target);
}

void Builder::Repeat(Tensor x, const Tensor& y, bool interleave) {
  if (ElementCount(y.shape) == 0) return Fill(y, 0);
  while (x.rank() < y.rank()) x = Unsqueeze(x, 0);
  Require(x.rank() == y.rank() && ElementCount(x.shape) > 0);
  Dims narrow;
  Dims wide;
  const auto add_axis = [&](int64_t in_x, int64_t in_y) {
    if (in_y == 1) return;
    narrow.push_back(in_x);
    wide.push_back(in_y);
  };
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t times = y.shape[axis] / x.shape[axis];
    if (!interleave) add_axis(1, times);
    add_axis(x.shape[axis], x.shape[axis]);
    if (interleave) add_axis(1, times);
  }
  Copy(ViewAs(x, narrow), ViewAs(y, wide));
}

void Builder::Triangle(const Tensor& x, bool upper, const Input& diagonal,
                       Tensor y) {
  Require(y.rank() >= 2);
  const size_t row = y.rank() - 2;
  if (std::holds_alternative<Tensor>(diagonal)) {
    // Only a run knows it, so it takes a mask: a number for each diagonal, seen
    // as a matrix of column less row.
    const int64_t rows = y.shape[row];
    const Tensor kept = Iota({rows + y.shape.back() - 1}, 1 - rows);
    Map(upper ? Function::kGe : Function::kLe, {kept, diagonal}, kept);
    const Tensor mask{
        kept.storage, kept.dtype, {rows, y.shape.back()}, {-1, 1}, rows - 1};
    return Map(Function::kWhere, {mask, x, 0}, y);
  }
  Copy(x, y);
  int64_t offset =
      std::clamp(std::get<Scalar>(diagonal).integer, -kMaxBytes, kMaxBytes);
  if (upper) {
    y = Transpose(y, row, row + 1);
    offset = -offset;
  }
  const size_t axis = offset < 0 ? row : row + 1;
  const int64_t skipped = std::min(std::abs(offset), y.shape[axis]);
  if (offset < 0) Fill(Slice(y, row, 0, skipped), 0);
  ZeroAboveDiagonal(*this, Slice(y, axis, skipped, y.shape[axis] - skipped));
}

void Builder::Eye(const Tensor& y, int64_t diagonal) {
  Fill(y, 0);
  const Tensor ones = Diagonal(y, diagonal);
  if (ElementCount(ones.shape) > 0) Fill(ones, 1);
}

void Builder::Gather(const Places& places, const Tensor& y,
                     const IndexOptions& options) {
  EmitIndexed(*this, Op::kGather, Read(places.table), places,
              Write(ViewAs(y, places.shape())), options);
}

void Builder::Scatter(const Tensor& values, const Places& places,
                      const IndexOptions& options) {
  EmitIndexed(*this, Op::kScatter, Read(BroadcastTo(values, places.shape())),
              places, Update(places.table), options);
}

void Builder::CacheWrite(const Tensor& slots, const Tensor& keeps,
                         const CacheRows& first,
                         const std::optional<CacheRows>& second) {
  Emit(Op::kCacheWrite, {},
       {Read(first.rows), second ? Read(second->rows) : Operand(), Read(slots),
        Read(keeps), Update(first.cache),
        second ? Update(second->cache) : Operand()});
}

}  // namespace memplan
