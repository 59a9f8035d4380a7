// Reductions. Those of quantised values are windows, which need no wide copy of
// their input and no kernel that a convolutional model lacks.

#include <algorithm>
#include <bit>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/constants.h"
#include "planner/build/pointwise.h"
#include "planner/import/tflite/fixed_point.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

// In order, and each once.
Dims ReducedAxes(OperatorCall& call) {
  const size_t rank = call.ArgInfo(0).shape.size();
  if (rank == 0) return {};
  Dims axes = WrapAxes(call.Ints(1), rank);
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes;
}

// Images in which each window is the elements behind one result.
struct ReducedWindows {
  Tensor x;
  Tensor y;
  WindowOptions window = {.strides = {1, 1},
                          .dilations = {1, 1},
                          .pads_before = {0, 0},
                          .pads_after = {0, 0}};
};

ReducedWindows AsWindows(OperatorCall& call, const Dims& axes) {
  Tensor x = call.Arg(0);
  Require(ElementCount(x.shape) > 0);
  const int64_t results = ElementCount(ReducedShape(x.shape, axes));
  const int64_t count = ElementCount(x.shape) / results;
  const bool adjacent =
      !axes.empty() && axes.back() - axes.front() + 1 == std::ssize(axes);
  const int64_t channels = adjacent ? x.strides[axes.back()] : 1;
  ReducedWindows views;
  if (channels == 1) {
    views.x = call.ReshapeOrCopy(MoveToBack(x, axes), {1, 1, results, count});
    views.y = ViewAs(call.Result(), {1, 1, results, 1});
    views.window.size = {1, count};
    return views;
  }
  const int64_t rows = x.shape[axes.front()];
  const int64_t batch = results / channels;
  views.x = ChannelsFirst(ViewAs(x, {batch, rows, count / rows, channels}));
  views.y = ChannelsFirst(ViewAs(call.Result(), {batch, 1, 1, channels}));
  views.window.size = {rows, count / rows};
  return views;
}

// The kernel divides its multiplier by the count, rounding down.
fb::Scaling DividedScale(const fb::Scaling& scale, int64_t count) {
  const int power = 63 - std::countl_zero(static_cast<uint64_t>(count));
  const int gain = std::min({power, 32, 31 + scale.shift()});
  return {static_cast<int32_t>((int64_t{scale.multiplier()} << gain) / count),
          scale.shift() - gain, 0};
}

void SumQuantized(OperatorCall& call, const Dims& axes, bool averages) {
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  Require(IsNarrowInteger(y.values.dtype));
  const ReducedWindows views = AsWindows(call, axes);
  const std::vector<int64_t>& size = views.window.size;
  const int64_t channels = views.x.shape[1];
  const Tensor one =
      AddConstant(call.graph(), "one", DType::kI8, {}, std::vector<int8_t>{1});
  const fb::Scaling scale = FixedScale(double{x.scale()} / y.scale());
  call.quantized().Conv(
      x.With(views.x), {BroadcastTo(one, {channels, 1, size[0], size[1]})},
      y.With(views.y),
      {.conv = {.window = views.window, .groups = channels},
       .result = {Rounding::kTwice},
       .scaling = averages ? DividedScale(scale, size[0] * size[1]) : scale});
}

void LowerReduction(OperatorCall& call, Reduction reduction) {
  const Dims axes = ReducedAxes(call);
  const Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  if (!call.IsQuantized(0)) {
    Require(x.dtype == y.dtype);
    return call.Reduce(reduction, x, axes, y);
  }
  if (reduction == Reduction::kSum || reduction == Reduction::kMean) {
    return SumQuantized(call, axes, reduction == Reduction::kMean);
  }
  if (!call.QuantizedArg(0).SameScheme(call.QuantizedResult())) {
    Decline("its input and its result must be quantised alike");
  }
  if (reduction == Reduction::kMin) return call.Reduce(reduction, x, axes, y);
  Require(reduction == Reduction::kMax);
  const ReducedWindows views = AsWindows(call, axes);
  call.Pool(Pooling::kMax, views.x, views.y, views.window);
}

void LowerArgReduction(OperatorCall& call, Reduction reduction) {
  const Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  const Tensor places =
      y.dtype == DType::kI64 ? y : call.Temporary(DType::kI64, y.shape);
  call.Reduce(reduction, x, WrapAxes({call.Int(1)}, x.rank()), places);
  if (places != y) call.Copy(places, y);
}

void LowerTopK(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor values = call.Result(0);
  Require(x.rank() > 0 && values.rank() == x.rank() &&
          values.shape.back() == call.Int(1));
  const Tensor places = call.Temporary(DType::kI64, values.shape);
  call.TopK(x, x.rank() - 1, /*largest=*/true, values, places);
  call.Copy(places, call.Result(1));
}

void LowerL2Normalization(OperatorCall& call) {
  constexpr double kLeastNorm = 1e-6;
  const Tensor x = call.Arg(0);
  Require(x.rank() > 0);
  const Dims last = AxesFrom(x.rank() - 1, x.rank());
  const Tensor norm = call.Temporary(x.dtype, ReducedShape(x.shape, last));
  call.Reduce(Reduction::kNorm2, x, last, norm);
  call.Activated(
      call.Options<wire::L2Norm>().activation(), [&](const Tensor& y) {
        (x / Pointwise(Function::kMaximum, {norm, kLeastNorm})).Store(call, y);
      });
}

// The result has 7 bits after the point, whatever the file says.
void LowerIntegerL2Normalization(OperatorCall& call) {
  const Quantized x = call.QuantizedArg(0);
  const Dims& shape = x.values.shape;
  Require(!shape.empty() && shape.back() <= INT16_MAX &&
          call.ResultInfo().dtype == x.values.dtype &&
          call.Options<wire::L2Norm>().activation() == Activation::kNone);
  IntegerFormulas formulas(call, call.graph());
  const Pointwise value = Pointwise(x.values) - x.zero_point();
  const Dims last = AxesFrom(shape.size() - 1, shape.size());
  const Tensor sum = call.Temporary(DType::kI32, ReducedShape(shape, last));
  call.Reduce(Reduction::kSum,
              formulas.Stored(value * value, DType::kI32, shape), last, sum);
  const auto [multipliers, shifts] = FixedInverseRoot(formulas, sum);
  // The kernel for uint8 shifts up by all 7 bits before it multiplies.
  const bool is_unsigned = x.values.dtype == DType::kU8;
  const Tensor down =
      formulas.Stored(Greatest((is_unsigned ? 0 : -7) - Pointwise(shifts), 0),
                      DType::kI8, sum.shape);
  const Pointwise scaled = FixedShift(
      FixedProduct(value << (Pointwise(shifts) + 7 + down), multipliers), down);
  (Pointwise(Function::kClamp, {scaled, INT8_MIN, INT8_MAX}) +
   (is_unsigned ? 128 : 0))
      .StoreExact(call, call.Result());
}

constexpr std::pair<const char*, Reduction> kReductionRules[] = {
    {"MEAN", Reduction::kMean},        {"SUM", Reduction::kSum},
    {"REDUCE_MAX", Reduction::kMax},   {"REDUCE_MIN", Reduction::kMin},
    {"REDUCE_PROD", Reduction::kProd}, {"REDUCE_ANY", Reduction::kAny},
    {"REDUCE_ALL", Reduction::kAll},
};

}  // namespace

void AddReductionRules(Rules& rules) {
  rules.AddRows(kReductionRules, LowerReduction);
  rules.Add("ARG_MAX", LowerArgReduction, Reduction::kArgMax);
  rules.Add("ARG_MIN", LowerArgReduction, Reduction::kArgMin);
  rules.Add("TOPK_V2", LowerTopK);
  rules.Add("L2_NORMALIZATION:float32", LowerL2Normalization);
  rules.Add("L2_NORMALIZATION:int8 L2_NORMALIZATION:uint8",
            LowerIntegerL2Normalization);
}

}  // namespace memplan::tflite
