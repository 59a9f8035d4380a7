// Operators that move elements without computing: each is a few strided copies.

#include <algorithm>

#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

void Concatenate(Call& call, const std::vector<Tensor>& inputs, int64_t dim) {
  const Tensor y = call.Result();
  Require(y.rank() > 0);
  const size_t axis = WrapAxis(dim, y.rank());
  int64_t start = 0;
  for (const Tensor& x : inputs) {
    // PyTorch accepts a tensor of shape [0] beside any others.
    if (ElementCount(x.shape) == 0) continue;
    Require(x.rank() == y.rank() && x.shape[axis] <= y.shape[axis] - start);
    Copy(call, x, Slice(y, axis, start, x.shape[axis]));
    start += x.shape[axis];
  }
  if (ElementCount(y.shape) == 0) {
    Fill(call, y, 0);
  } else {
    Require(start == y.shape[axis]);
  }
}

void LowerStack(Call& call) {
  std::vector<Tensor> inputs = call.List(0);
  const int64_t dim = call.Int("dim", 0);
  for (Tensor& x : inputs) x = Unsqueeze(x, WrapAxis(dim, x.rank() + 1));
  Concatenate(call, inputs, dim);
}

// Inputs of too low a rank gain axes of extent 1; a vector lies along
// `vector_axis`.
void StackAlong(Call& call, int64_t dim, size_t vector_axis) {
  std::vector<Tensor> inputs = call.List(0);
  const size_t rank = call.Expected().rank();
  for (Tensor& x : inputs) {
    if (x.rank() == 1 && rank > 1 && vector_axis == 1) x = Unsqueeze(x, 0);
    while (x.rank() < rank) x = Unsqueeze(x, x.rank());
  }
  Concatenate(call, inputs, rank == 1 ? 0 : dim);
}

// Along one axis, `count` elements of the result from `to` on are those of the
// input from `from` on, `step` apart.
struct Run {
  int64_t to = 0;
  int64_t count = 0;
  int64_t from = 0;
  int64_t step = 1;
};

// For each axis, the runs that make it up.
using Runs = std::vector<std::vector<Run>>;

Runs WholeAxes(const Tensor& x) {
  Runs runs;
  for (const int64_t extent : x.shape) runs.push_back({{.count = extent}});
  return runs;
}

void CopyRuns(Call& call, const Tensor& x, const Tensor& y, const Runs& runs,
              size_t axis = 0) {
  Require(x.rank() == y.rank());
  if (ElementCount(y.shape) == 0) return Fill(call, y, 0);
  if (axis == x.rank()) return Copy(call, x, y);
  int64_t covered = 0;
  for (const auto [to, count, from, step] : runs[axis]) {
    if (count == 0) continue;
    const int64_t last = from + (count - 1) * step;
    Require(count > 0 && to >= 0 && to + count <= y.shape[axis] &&
            std::min(from, last) >= 0 && std::max(from, last) < x.shape[axis]);
    CopyRuns(call, Slice(x, axis, from, count, step), Slice(y, axis, to, count),
             runs, axis + 1);
    covered += count;
  }
  Require(covered == y.shape[axis]);
}

void Flip(Call& call, const Dims& dims) {
  const Tensor x = AtLeast1d(call.In(0));
  Runs runs = WholeAxes(x);
  for (const int64_t dim : dims) {
    const size_t axis = WrapAxis(dim, x.rank());
    runs[axis] = {{0, x.shape[axis], x.shape[axis] - 1, -1}};
  }
  CopyRuns(call, x, AtLeast1d(call.Result()), runs);
}

void LowerRoll(Call& call) {
  Tensor x = AtLeast1d(call.In(0));
  Tensor y = AtLeast1d(call.Result());
  const Dims shifts = call.Ints("shifts");
  Dims dims = call.Ints("dims");
  if (dims.empty()) {
    x = ReshapeOrCopy(call, x, {ElementCount(x.shape)});
    y = Must(Reshape(y, x.shape));
    dims = {0};
  }
  Require(dims.size() == shifts.size());
  Runs runs = WholeAxes(x);
  Dims totals(x.rank(), 0);
  for (size_t i = 0; i < dims.size(); ++i) {
    const size_t axis = WrapAxis(dims[i], x.rank());
    const int64_t extent = std::max<int64_t>(x.shape[axis], 1);
    const int64_t shift = (totals[axis] + shifts[i] % extent + extent) % extent;
    totals[axis] = shift;
    runs[axis] = {{0, shift, extent - shift}, {shift, extent - shift, 0}};
  }
  CopyRuns(call, x, y, runs);
}

// `pads` lists the last axis first. A negative pad crops.
void Pad(Call& call, llvm::StringRef mode) {
  Tensor x = call.In(0);
  Tensor y = call.Result();
  const Dims pads = call.Ints(1);
  Require(pads.size() % 2 == 0 && pads.size() / 2 <= x.rank() &&
          y.rank() == x.rank());
  const bool constant = mode == "constant";
  if (constant) Fill(call, y, call.Number("value", 0));
  Runs runs = WholeAxes(x);
  for (size_t i = 0; i < pads.size() / 2; ++i) {
    const size_t axis = x.rank() - 1 - i;
    const int64_t n = x.shape[axis];
    const int64_t before = pads[2 * i];
    const int64_t after = pads[2 * i + 1];
    Require(before >= -n && after >= -n && before <= kMaxBytes &&
            after <= kMaxBytes && before + n + after == y.shape[axis]);
    const int64_t head = std::max<int64_t>(before, 0);
    const int64_t tail = std::max<int64_t>(after, 0);
    const int64_t kept = y.shape[axis] - head - tail;
    const int64_t end = head + kept;
    Require(kept >= 0);
    runs[axis] = {{head, kept, head - before}};
    if (constant) {
      y = Slice(y, axis, head, kept);
      runs[axis][0].to = 0;
    } else if (mode == "reflect") {
      runs[axis].insert(runs[axis].end(),
                        {{0, head, head, -1}, {end, tail, n - 2, -1}});
    } else if (mode == "replicate") {
      runs[axis].insert(runs[axis].end(),
                        {{0, head, 0, 0}, {end, tail, n - 1, 0}});
    } else {
      Require(mode == "circular" && head <= kept && tail <= kept);
      runs[axis].insert(runs[axis].end(),
                        {{0, head, kept - before}, {end, tail, head - before}});
    }
  }
  CopyRuns(call, x, y, runs);
}

// Stretches each axis of `x` to that of `y`, a whole multiple, by repeating
// each element if `interleave` and else the whole axis.
void Repeat(Call& call, Tensor x, const Tensor& y, bool interleave) {
  if (ElementCount(y.shape) == 0) return Fill(call, y, 0);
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
  Copy(call, Must(Reshape(x, narrow)), Must(Reshape(y, wide)));
}

void LowerRepeatInterleave(Call& call) {
  Require(call.node().overload == "self_int");
  const Tensor x = call.In(0);
  Dims shape = AtLeast1d(x).shape;
  const size_t axis = call.Axis("dim", shape.size(), -1);
  Require(
      !__builtin_mul_overflow(shape[axis], call.Int("repeats"), &shape[axis]));
  Repeat(call, x, Must(Reshape(call.Result(), shape)), /*interleave=*/true);
}

// Only whole factors, for which every rounding rule picks the same source.
void RequireWholeFactors(const Call& call) {
  for (const auto& [name, argument] : call.node().arguments) {
    if (!name.contains("scale")) continue;
    const auto require_whole = [](const Argument& factor) {
      Require(factor.number.real == std::trunc(factor.number.real));
    };
    require_whole(argument);
    std::ranges::for_each(argument.items, require_whole);
  }
}

void LowerUpsampleNearest(Call& call) {
  RequireWholeFactors(call);
  Repeat(call, call.In(0), call.Result(), /*interleave=*/true);
}

void LowerUpsampleNearestBackward(Call& call) {
  RequireWholeFactors(call);
  const Tensor g = call.In(0);
  const Tensor dx = call.Result();
  Require(g.rank() == dx.rank() && ElementCount(dx.shape) > 0);
  Dims shape;
  Dims repeats;
  for (size_t axis = 0; axis < g.rank(); ++axis) {
    shape.push_back(dx.shape[axis]);
    if (g.shape[axis] == dx.shape[axis]) continue;
    repeats.push_back(std::ssize(shape));
    shape.push_back(g.shape[axis] / dx.shape[axis]);
  }
  Reduce(call, Reduction::kSum, Must(Reshape(g, shape)), repeats, dx);
}

// [..., C * r * r, H, W] and [..., C, H * r, W * r] as the same elements.
std::pair<Tensor, Tensor> PairPixels(const Tensor& deep, const Tensor& wide,
                                     int64_t factor) {
  Require(deep.rank() >= 3 && wide.rank() == deep.rank());
  const auto first = static_cast<int64_t>(deep.rank()) - 3;
  const int64_t channels = wide.shape[first];
  const int64_t height = deep.shape[first + 1];
  const int64_t width = deep.shape[first + 2];
  Dims deep_shape(deep.shape.begin(), deep.shape.begin() + first);
  Dims wide_shape = deep_shape;
  deep_shape.append({channels, factor, factor, height, width});
  wide_shape.append({channels, height, factor, width, factor});
  return {MoveToBack(Must(Reshape(deep, deep_shape)),
                     {first + 3, first + 1, first + 4, first + 2}),
          Must(Reshape(wide, wide_shape))};
}

// Zeroes y[..., i, j] where j > i, without a mask. A square's upper triangle is
// blocks of side 1, 2, 4, ... along the diagonal, one strided view for each:
//
//   . 1 2 2 4
//   . . 2 2 4
//   . . . 1 4
//   . . . . 4
void ZeroAboveDiagonal(Call& call, const Tensor& y) {
  const size_t row = y.rank() - 2;
  const size_t column = row + 1;
  const auto block = [&](int64_t top, int64_t rows, int64_t left,
                         int64_t columns) {
    return Slice(Slice(y, row, top, rows), column, left, columns);
  };
  const int64_t n = std::min(y.shape[row], y.shape[column]);
  if (n == 0) return;
  if (y.shape[column] > n) Fill(call, block(0, n, n, y.shape[column] - n), 0);
  for (int64_t side = 1; side < n; side *= 2) {
    const int64_t whole = n / (2 * side);
    if (whole > 0) {
      Tensor blocks = Unsqueeze(block(0, side, side, side), row);
      blocks.shape[row] = whole;
      blocks.strides[row] = 2 * side * (y.strides[row] + y.strides[column]);
      Fill(call, blocks, 0);
    }
    const int64_t top = 2 * side * whole;
    if (top + side < n) {
      Fill(call, block(top, side, top + side, n - top - side), 0);
    }
  }
}

void KeepTriangle(Call& call, bool upper) {
  Tensor y = CopyOfSelf(call);
  Require(y.rank() >= 2);
  const size_t row = y.rank() - 2;
  int64_t diagonal = std::clamp(call.Int("diagonal", 0), -kMaxBytes, kMaxBytes);
  if (upper) {
    y = Transpose(y, row, row + 1);
    diagonal = -diagonal;
  }
  const size_t axis = diagonal < 0 ? row : row + 1;
  const int64_t skipped = std::min(std::abs(diagonal), y.shape[axis]);
  if (diagonal < 0) Fill(call, Slice(y, row, 0, skipped), 0);
  ZeroAboveDiagonal(call, Slice(y, axis, skipped, y.shape[axis] - skipped));
}

}  // namespace

void AddCopyRules(Rules& rules) {
  // The constant behind lift_fresh must survive writes to its result.
  rules.Add(
      "clone _to_copy lift_fresh lift_fresh_copy prims.convert_element_type",
      [](Call& call) { CopyOfSelf(call); });
  rules.Add("copy", [](Call& call) {
    // `x[0] = y` may give y leading axes of extent 1 that x[0] lacks.
    Tensor source = call.In("src");
    const Tensor y = call.Result();
    while (source.rank() > y.rank() && source.shape[0] == 1) {
      source = Select(source, 0, 0);
    }
    Copy(call, source, y);
  });
  rules.Add("native_dropout", [](Call& call) {
    Require(!call.Flag("train", true) || call.Real("p", 0) == 0);
    CopyOfSelf(call);
    Fill(call, call.Result(1), 1);
  });
  rules.Add("cat concat concatenate", [](Call& call) {
    Concatenate(call, call.List(0), call.Int("dim", 0));
  });
  rules.Add("stack", LowerStack);
  rules.Add("vstack row_stack", [](Call& call) { StackAlong(call, 0, 1); });
  rules.Add("hstack column_stack", [](Call& call) { StackAlong(call, 1, 0); });
  rules.Add("dstack", [](Call& call) { StackAlong(call, 2, 1); });
  rules.Add("flip", [](Call& call) { Flip(call, call.Ints("dims")); });
  rules.Add("flipud", [](Call& call) { Flip(call, {0}); });
  rules.Add("fliplr", [](Call& call) { Flip(call, {1}); });
  rules.Add("roll", LowerRoll);
  rules.Add("pad constant_pad_nd",
            [](Call& call) { Pad(call, call.Text("mode", "constant")); });
  rules.Add("reflection_pad1d reflection_pad2d reflection_pad3d",
            [](Call& call) { Pad(call, "reflect"); });
  rules.Add("replication_pad1d replication_pad2d replication_pad3d",
            [](Call& call) { Pad(call, "replicate"); });
  rules.Add("repeat tile", [](Call& call) {
    Repeat(call, call.In(0), call.Result(), /*interleave=*/false);
  });
  rules.Add("repeat_interleave", LowerRepeatInterleave);
  for (const char* form : {"upsample_nearest", "_upsample_nearest_exact"}) {
    for (const int axes : {1, 2, 3}) {
      const std::string name = Format("{0}{1}d", form, axes);
      rules.Add(name, LowerUpsampleNearest);
      rules.Add(name + "_backward", LowerUpsampleNearestBackward);
    }
  }
  rules.Add("pixel_shuffle", [](Call& call) {
    const auto [x, y] = PairPixels(call.In(0), call.Result(), call.Int(1));
    Copy(call, x, y);
  });
  rules.Add("pixel_unshuffle", [](Call& call) {
    const auto [y, x] = PairPixels(call.Result(), call.In(0), call.Int(1));
    Copy(call, x, y);
  });
  rules.Add("tril", [](Call& call) { KeepTriangle(call, /*upper=*/false); });
  rules.Add("triu", [](Call& call) { KeepTriangle(call, /*upper=*/true); });
}

}  // namespace memplan::pt2
