// The normalisations, and ONNX Runtime's fusions that end in one.

#include <algorithm>

#include "planner/build/formulas.h"
#include "planner/build/pointwise.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

// Defaults are f32, as the attribute would be.
constexpr double kEpsilon = 1e-5F;
constexpr double kFusedEpsilon = 1e-12F;

OptionalTensor OptionalResult(OnnxCall& call, size_t index) {
  if (!call.Wants(index)) return {};
  return call.Result(index);
}

// Layer norm if `centered`, else RMS norm, which has no bias and no mean.
void NormalizeLayer(OnnxCall& call, bool centered) {
  const Dims& shape = call.Shape(0);
  const size_t axis = call.Axis("axis", shape.size(), -1);
  call.Declare(0, call.TypeOf(centered ? 0 : 1), shape);
  for (const size_t statistic : {1, 2}) {
    call.Declare(statistic, TypeAttribute(call, "stash_type", DType::kF32),
                 ReducedShape(shape, AxesFrom(axis, shape.size())));
  }
  call.Norm(call.In(0), call.Result(),
            {.axes = shape.size() - axis,
             .centered = centered,
             .epsilon = call.Real("epsilon", kEpsilon),
             .weight = call.In(1),
             .bias = centered ? call.OptionalIn(2) : std::nullopt,
             .mean = centered ? OptionalResult(call, 1) : std::nullopt,
             .rstd = OptionalResult(call, centered ? 2 : 1)});
}

// Opset 18 has a weight for each group, and later ones for each channel.
void NormalizeGroups(OnnxCall& call, int64_t groups) {
  Divide(RankedShape(call, 0, 2)[1], groups);
  const Tensor y = ResultLikeInput(call);
  call.GroupNorm(call.In(0), groups, y,
                 {.epsilon = call.Real("epsilon", kEpsilon),
                  .weight = call.In(1),
                  .bias = call.In(2)});
}

void LowerBatchNorm(OnnxCall& call) {
  RankedShape(call, 0, 1);
  DeclareLikeInput(call);
  // Before opset 14, asking for statistics is what selects training.
  bool training = call.Flag("training_mode");
  for (size_t i = 1; i < call.result_count(); ++i) {
    call.Declare(i, call.TypeOf(3), call.Shape(3));
    training |= call.Wants(i);
  }
  Require(!training);
  const auto with_channels = [](const Tensor& x) {
    return x.rank() == 1 ? Unsqueeze(x, 1) : x;
  };
  call.BatchNorm(with_channels(call.In(0)), with_channels(call.Result()),
                 {call.In(1), call.In(2), call.In(3), call.In(4),
                  call.Real("epsilon", kEpsilon)});
}

// A temporary for one number for each slice along the axes.
Tensor PerSlice(OnnxCall& call, const Tensor& x, const Dims& axes) {
  Require(IsFloat(x.dtype));
  return call.Temporary(AccumulatorType(x.dtype), ReducedShape(x.shape, axes));
}

void LowerLpNorm(OnnxCall& call) {
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const Dims axes = CheckAxes({call.Int("axis", -1)}, x.rank());
  const Tensor norm = PerSlice(call, x, axes);
  if (call.Int("p", 2) == 1) {
    call.Map(Function::kAbs, {x}, y);
    call.Reduce(Reduction::kSum, y, axes, norm);
  } else {
    Require(call.Int("p", 2) == 2);
    call.Reduce(Reduction::kNorm2, x, axes, norm);
  }
  // A slice of zeros stays so.
  call.Map(Function::kWhere, {norm, norm, 1}, norm);
  call.Map(Function::kDiv, {x, norm}, y);
}

void LowerMeanVarianceNorm(OnnxCall& call) {
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const Dims axes = AxesOrAll(
      call.HasAttribute("axes") ? call.Ints("axes") : Dims{0, 2, 3}, x.rank());
  const Tensor mean = PerSlice(call, x, axes);
  const Tensor deviation = PerSlice(call, x, axes);
  call.Reduce(Reduction::kMean, x, axes, mean);
  const Tensor variance =
      call.Temporary(formulas::SquareType(x.dtype), deviation.shape);
  call.Reduce(Reduction::kVariance, x, axes, variance);
  call.Map(Function::kSqrt, {variance}, deviation);
  call.Map(Function::kAdd, {deviation, call.Real("epsilon", 1e-9F)}, deviation);
  ((Pointwise(x) - mean) / deviation).Store(call, y);
}

// The window's sum takes a step for each of its channels.
void LowerLrn(OnnxCall& call) {
  constexpr int64_t kMaxWindow = 64;
  const int64_t channels = RankedShape(call, 0, 2)[1];
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const int64_t size = call.Int("size");
  Require(IsFloat(y.dtype) && size > 0 && size <= kMaxWindow);
  const Tensor sum = call.WideScratch(y);
  call.Map(Function::kMul, {x, x}, sum);
  for (int64_t shift = -((size - 1) / 2); shift <= size / 2; ++shift) {
    const int64_t count = channels - std::abs(shift);
    if (shift == 0 || count <= 0) continue;
    const Tensor from = Slice(x, 1, std::max<int64_t>(shift, 0), count);
    const Tensor to = Slice(sum, 1, std::max<int64_t>(-shift, 0), count);
    call.Map(Function::kMulAdd, {to, from, from}, to);
  }
  const double weight = call.Real("alpha", 1e-4F) / static_cast<double>(size);
  call.Map(Function::kMulAdd, {call.Real("bias", 1), sum, weight}, sum);
  call.Map(Function::kPow, {sum, call.Real("beta", 0.75)}, sum);
  call.Map(Function::kDiv, {x, sum}, y);
}

// The norm of input + skip + bias.
void NormalizeSum(OnnxCall& call, bool centered) {
  const Dims& shape = RankedShape(call, 0, 1);
  Dims rows = shape;
  rows.back() = 1;
  DeclareLikeInput(call);
  call.Declare(1, DType::kF32, rows);
  call.Declare(2, DType::kF32, rows);
  call.Declare(3, call.TypeOf(0), shape);
  Require(centered || !call.Wants(1));
  const Tensor sum = call.Result(call.Wants(3) ? 3 : 0);
  call.Map(Function::kAdd, {call.In(0), call.In(1)}, sum);
  if (const OptionalTensor bias = call.OptionalIn(centered ? 4 : 3)) {
    call.Map(Function::kAdd, {sum, *bias}, sum);
  }
  call.Norm(sum, call.Result(),
            {.centered = centered,
             .epsilon = call.Real("epsilon", kFusedEpsilon),
             .weight = call.In(2),
             .bias = centered ? call.OptionalIn(3) : std::nullopt,
             .mean = OptionalResult(call, 1),
             .rstd = OptionalResult(call, 2)});
}

void DeclareEmbedding(OnnxCall& call, Type type) {
  const Dims& ids = RankedShape(call, 0, 2, 2);
  const Dims shape = {ids[0], ids[1], RankedShape(call, 2, 2, 2)[1]};
  call.Declare(0, type, shape);
  call.Declare(1, DType::kI32, {ids[0]});
  call.Declare(2, type, shape);
}

// The norm of the sum of word, position and segment embeddings, and the number
// of tokens that the mask keeps.
void LowerEmbedLayerNorm(OnnxCall& call) {
  DeclareEmbedding(call, call.TypeOf(2));
  const Tensor sum = call.Result(call.Wants(2) ? 2 : 0);
  GatherRows(call, call.In(2), call.In(0), sum);
  const auto add_rows = [&](size_t table, size_t ids) {
    const Tensor rows = call.Temporary(sum.dtype, sum.shape);
    GatherRows(call, call.In(table), call.In(ids), rows);
    call.Map(Function::kAdd, {sum, rows}, sum);
  };
  if (call.Has(8)) {
    add_rows(3, 8);
  } else {
    Require(RankedShape(call, 3, 2, 2)[0] >= sum.shape[1]);
    call.Map(Function::kAdd, {sum, Slice(call.In(3), 0, 0, sum.shape[1])}, sum);
  }
  if (call.Has(1)) add_rows(4, 1);
  call.Norm(sum, call.Result(),
            {.centered = true,
             .epsilon = call.Real("epsilon", kFusedEpsilon),
             .weight = call.In(5),
             .bias = call.In(6)});
  if (!call.Wants(1)) return;
  if (!call.Has(7)) return call.Fill(call.Result(1), 0);
  RankedShape(call, 7, 2, 2);
  call.Reduce(Reduction::kSum, call.In(7), {1}, call.Result(1));
}

}  // namespace

void AddNormRules(Rules& rules) {
  rules.Add("LayerNormalization", NormalizeLayer, /*centered=*/true);
  // ONNX Runtime keeps the second in the default domain.
  rules.Add("RMSNormalization SimplifiedLayerNormalization", NormalizeLayer,
            /*centered=*/false);
  rules.Add("GroupNormalization", [](OnnxCall& call) {
    NormalizeGroups(call, call.Int("num_groups"));
  });
  rules.Add("InstanceNormalization", [](OnnxCall& call) {
    NormalizeGroups(call, std::max<int64_t>(RankedShape(call, 0, 2)[1], 1));
  });
  rules.Add("BatchNormalization", LowerBatchNorm);
  rules.Add("LpNormalization", LowerLpNorm);
  rules.Add("MeanVarianceNormalization", LowerMeanVarianceNorm);
  rules.Add("LRN", LowerLrn);
  rules.Add("com.microsoft.SkipLayerNormalization", NormalizeSum,
            /*centered=*/true);
  rules.Add("com.microsoft.SkipSimplifiedLayerNormalization", NormalizeSum,
            /*centered=*/false);
  rules.Add("com.microsoft.EmbedLayerNormalization", LowerEmbedLayerNorm);
  rules.AddPlanned("com.microsoft.QEmbedLayerNormalization", DeclareEmbedding,
                   DType::kF32);
  rules.AddPlanned("com.microsoft.GroupNorm com.microsoft.SkipGroupNorm",
                   [](OnnxCall& call) {
                     DeclareLikeInput(call);
                     call.Declare(1, call.TypeOf(0), call.Shape(0));
                   });
}

}  // namespace memplan::onnx
