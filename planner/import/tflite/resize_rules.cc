// Resizing of images, which are [N, H, W, C].

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/constants.h"
#include "planner/build/pointwise.h"
#include "planner/build/resize.h"
#include "planner/import/tflite/rules.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

// Integer kernels measure places and weights in these parts of a pixel.
constexpr int64_t kPixelParts = 1024;

struct ResizedAxis {
  size_t axis;
  int64_t from;
  int64_t to;
  bool align_corners;
  bool half_pixel;

  int64_t ends() const { return align_corners && to > 1 ? 1 : 0; }
  // Between results, and where one lies, in the input's pixels.
  float Step() const {
    return static_cast<float>(from - ends()) / static_cast<float>(to - ends());
  }
  float Place(int64_t i) const {
    const float centre = half_pixel ? 0.5F : 0;
    const float scaled = (static_cast<float>(i) + centre) * Step();
    return scaled - centre;
  }
  // The same in parts of a pixel.
  int64_t FixedStep() const {
    return (kPixelParts * (from - ends()) + (to - ends()) / 2) / (to - ends());
  }
  int64_t FixedPlace(int64_t i) const {
    return i * FixedStep() +
           (half_pixel ? FixedStep() / 2 - kPixelParts / 2 : 0);
  }
};
using ResizedAxes = std::array<ResizedAxis, 2>;

ResizedAxes AxesOfResize(OperatorCall& call, const auto& options) {
  const Dims& x = call.ArgInfo(0).shape;
  const Dims& y = call.ResultInfo().shape;
  Require(x.size() == 4 && y.size() == 4 && x[0] == y[0] && x[3] == y[3] &&
          ElementCount(x) > 0 && call.Ints(1) == Dims{y[1], y[2]} &&
          std::max({x[1], x[2], y[1], y[2]}) <= kMaxResizedExtent &&
          call.ArgInfo(0).dtype == call.ResultInfo().dtype);
  const auto along = [&](size_t axis) {
    return ResizedAxis{axis, x[axis], y[axis], options.align_corners(),
                       options.half_pixel()};
  };
  return {along(1), along(2)};
}

void LowerNearest(OperatorCall& call) {
  std::vector<AxisSources> sources;
  for (const ResizedAxis& along :
       AxesOfResize(call, call.Options<wire::ResizeNearest>())) {
    AxisSources& list = sources.emplace_back(AxisSources{along.axis});
    for (int64_t i = 0; i < along.to; ++i) {
      const float place =
          (static_cast<float>(i) + (along.half_pixel ? 0.5F : 0)) *
          along.Step();
      const auto nearest = static_cast<int64_t>(
          along.align_corners ? std::round(place) : std::floor(place));
      list.places.push_back(
          static_cast<int32_t>(std::min(nearest, along.from - 1)));
    }
  }
  PickAlongAxes(call, call.graph(), call.Arg(0), sources, call.Result());
}

// One axis of a transposed convolution that enlarges by a power of two.
struct Tent {
  int64_t stride;
  std::vector<int64_t> weights;
  // The sum of the weights that meet in one result.
  int64_t total;
  // Copies of the input's edges, and the results that come before the first.
  int64_t before;
  int64_t after;
  int64_t cropped;
};

std::optional<Tent> TentOf(const ResizedAxis& along) {
  const int64_t step = along.FixedStep();
  if (step <= 0 || kPixelParts % step != 0) return std::nullopt;
  Tent tent{.stride = kPixelParts / step, .total = kPixelParts};
  int64_t first = 0;
  while (along.FixedPlace(first - 1) > -kPixelParts) --first;
  int64_t unit = kPixelParts;
  for (int64_t i = first; along.FixedPlace(i) < kPixelParts; ++i) {
    tent.weights.push_back(kPixelParts - std::abs(along.FixedPlace(i)));
    unit = std::gcd(unit, tent.weights.back());
  }
  for (int64_t& weight : tent.weights) weight /= unit;
  tent.total /= unit;
  tent.before = along.FixedPlace(0) < 0 ? 1 : 0;
  tent.after = std::max<int64_t>(
      DivideUp(along.FixedPlace(along.to - 1), kPixelParts) + 1 - along.from,
      0);
  tent.cropped = tent.before * tent.stride - first;
  return tent;
}

// As a depthwise convolution, if its weights fit in a byte.
bool EnlargeByTents(OperatorCall& call, const ResizedAxes& axes) {
  const std::optional<Tent> rows = TentOf(axes[0]);
  const std::optional<Tent> columns = TentOf(axes[1]);
  if (!rows || !columns ||
      std::ranges::max(rows->weights) * std::ranges::max(columns->weights) >
          UINT8_MAX) {
    return false;
  }
  std::vector<uint8_t> weights;
  for (const int64_t row : rows->weights) {
    for (const int64_t column : columns->weights)
      weights.push_back(row * column);
  }
  const bool is_signed = std::ranges::max(weights) <= INT8_MAX;
  const Dims size = {std::ssize(rows->weights), std::ssize(columns->weights)};
  const Tensor tent =
      AddConstant(call.graph(), "resize", is_signed ? DType::kI8 : DType::kU8,
                  size, weights);
  Tensor x = ChannelsFirst(call.Arg(0));
  const Tensor y = ChannelsFirst(call.Result());
  const int64_t channels = x.shape[1];
  const Dims padded = {x.shape[0], rows->before + x.shape[2] + rows->after,
                       columns->before + x.shape[3] + columns->after, channels};
  if (padded != call.ArgInfo(0).shape) {
    const Tensor source =
        std::exchange(x, ChannelsFirst(call.Temporary(x.dtype, padded)));
    call.Pad(source, x,
             {.before = {0, 0, rows->before, columns->before},
              .after = {0, 0, rows->after, columns->after},
              .mode = PadMode::kReplicate});
  }
  WindowOptions window{.strides = {rows->stride, columns->stride},
                       .dilations = {1, 1},
                       .pads_before = {rows->cropped, columns->cropped}};
  for (size_t i = 0; i < 2; ++i) {
    window.pads_after.push_back((x.shape[2 + i] - 1) * window.strides[i] +
                                size[i] - window.pads_before[i] -
                                y.shape[2 + i]);
  }
  // The largest multiplier leaves sums as they are, for the shift to round.
  const int bits = std::countr_zero<uint64_t>(rows->total * columns->total);
  call.quantized().Conv(
      {x}, {BroadcastTo(tent, {channels, 1, size[0], size[1]})}, {y},
      {.conv = {.window = std::move(window),
                .groups = channels,
                .transposed = true},
       .result = {Rounding::kTwice},
       .scaling = fb::Scaling(INT32_MAX, -bits, 0)});
  return true;
}

struct Neighbours {
  // [2, results]: the pixels before and after each.
  Tensor places;
  // Of the second: floats, or parts of a pixel.
  Tensor weights;
};

Neighbours AddNeighbours(Graph& graph, const ResizedAxis& along, bool real) {
  std::vector<int32_t> places(2 * along.to);
  std::vector<float> reals;
  std::vector<int32_t> parts;
  const auto last = static_cast<double>(along.from - 1);
  for (int64_t i = 0; i < along.to; ++i) {
    const double place =
        real ? along.Place(i)
             : static_cast<double>(along.FixedPlace(i)) / kPixelParts;
    const double within = std::clamp(place, 0.0, last);
    places[i] = static_cast<int32_t>(within);
    places[along.to + i] = static_cast<int32_t>(std::ceil(within));
    reals.push_back(static_cast<float>(place - places[i]));
    parts.push_back(static_cast<int32_t>((within - places[i]) * kPixelParts));
  }
  return {AddConstant(graph, "resize", DType::kI32, {2, along.to}, places),
          real ? AddConstant(graph, "resize", DType::kF32, {along.to}, reals)
               : AddConstant(graph, "resize", DType::kI32, {along.to}, parts)};
}

// A row of the result at a time, so that the four neighbours of its pixels take
// little memory.
void InterpolateRows(OperatorCall& call, const ResizedAxes& axes, bool real) {
  const Tensor x = call.Arg(0);
  const Neighbours rows = AddNeighbours(call.graph(), axes[0], real);
  const Neighbours columns = AddNeighbours(call.graph(), axes[1], real);
  const VariableId index = call.LoopIndex(axes[0].to);
  call.BeginLoop(index);
  const Tensor pair = Unsqueeze(Unsqueeze(Select(rows.places, 1, index), 1), 1);
  const Places places = Indexed(x, {std::nullopt, pair, columns.places});
  // [N, 2, 2, W, C]
  const Tensor corners = call.Temporary(x.dtype, places.shape());
  call.Gather(places, corners);
  const auto at = [&](int64_t row, int64_t column) {
    return Pointwise(Select(Select(corners, 1, row), 1, column));
  };
  const Pointwise down = Select(rows.weights, 0, index);
  const Pointwise right = Unsqueeze(columns.weights, 1);
  const Tensor y = Select(call.Result(), 1, index);
  if (real) {
    const Pointwise up = 1 - down;
    const Pointwise left = 1 - right;
    (at(0, 0) * up * left + at(1, 0) * down * left + at(0, 1) * up * right +
     at(1, 1) * down * right + 0.5)
        .StoreTruncated(call, y);
  } else {
    const auto blend = [](const Pointwise& a, const Pointwise& b,
                          const Pointwise& weight) {
      return Pointwise(Function::kMulAdd, {a * kPixelParts, b - a, weight});
    };
    const Pointwise sum = blend(blend(at(0, 0), at(0, 1), right),
                                blend(at(1, 0), at(1, 1), right), down);
    constexpr int64_t kTotal = kPixelParts * kPixelParts;
    const Pointwise half = Pointwise(Function::kSign, {sum}) * (kTotal / 2);
    Pointwise(Function::kDivTrunc, {sum + half, kTotal}).StoreExact(call, y);
  }
  call.End();
}

void LowerBilinear(OperatorCall& call) {
  const auto& options = call.Options<wire::ResizeBilinear>();
  const ResizedAxes axes = AxesOfResize(call, options);
  const Tensor x = call.Arg(0);
  Require(!options.align_corners() || !options.half_pixel());
  std::vector<AxisPositions> changed;
  for (const ResizedAxis& along : axes) {
    if (along.from == along.to || along.from == 1) continue;
    AxisPositions& list = changed.emplace_back(AxisPositions{along.axis});
    for (int64_t i = 0; i < along.to; ++i) {
      list.positions.push_back(along.Place(i));
    }
  }
  Dims stretched = call.ResultInfo().shape;
  for (const AxisPositions& list : changed) {
    stretched[list.axis] = x.shape[list.axis];
  }
  if (changed.empty()) return call.Give(BroadcastTo(x, stretched));
  if (IsFloat(x.dtype)) {
    return Interpolate(call, call.graph(), BroadcastTo(x, stretched),
                       std::move(changed), {}, call.Result());
  }
  Require(IsNarrowInteger(x.dtype));
  // The kernel for uint8 computes in floats, which are exact for some steps.
  const bool real =
      x.dtype == DType::kU8 && llvm::any_of(axes, [](const ResizedAxis& along) {
        return along.FixedStep() * (along.to - along.ends()) !=
               kPixelParts * (along.from - along.ends());
      });
  if (!real && EnlargeByTents(call, axes)) return;
  InterpolateRows(call, axes, x.dtype == DType::kU8);
}

}  // namespace

void AddResizeRules(Rules& rules) {
  rules.Add("RESIZE_NEAREST_NEIGHBOR", LowerNearest);
  rules.Add("RESIZE_BILINEAR", LowerBilinear);
}

}  // namespace memplan::tflite
