// The normalisations, and ONNX Runtime's fusions that end in one.

#include <algorithm>

#include "planner/import/onnx/compute/compute.h"
#include "planner/ir/pointwise.h"

namespace memplan::onnx {
namespace {

// Defaults are f32, as the attribute would be.
constexpr double kEpsilon = 1e-5F;
constexpr double kFusedEpsilon = 1e-12F;

struct Norm {
  size_t axes = 1;
  bool centered = true;
  double default_epsilon = kEpsilon;
  std::optional<Tensor> scale;
  std::optional<Tensor> bias;
  std::optional<Tensor> mean;
  std::optional<Tensor> rstd;
};

std::optional<Tensor> OptionalResult(Call& call, size_t index) {
  if (!call.Wants(index)) return {};
  return call.Result(index);
}

void Normalize(Call& call, const Tensor& x, const Norm& norm, const Tensor& y) {
  const auto affine = [&](const std::optional<Tensor>& parameter) {
    return parameter ? Read(Must(Broadcast(*parameter, x.shape))) : Operand();
  };
  const auto rows = llvm::ArrayRef<int64_t>(x.shape).drop_back(norm.axes);
  const auto statistic = [&](const std::optional<Tensor>& result) {
    return result ? Write(Must(Reshape(*result, rows))) : Operand();
  };
  Attributes attributes;
  attributes.axes = static_cast<uint8_t>(norm.axes);
  attributes.centered = norm.centered;
  attributes.epsilon = call.Real("epsilon", norm.default_epsilon);
  call.Emit(Op::kNorm, std::move(attributes),
            {Read(x), affine(norm.scale), affine(norm.bias), Write(y),
             statistic(norm.mean), statistic(norm.rstd)});
}

// Layer norm if `centered`, else RMS norm, which has no bias and no mean.
void NormalizeLayer(Call& call, bool centered) {
  const Dims& shape = call.Shape(0);
  const size_t axis = call.Axis("axis", shape.size(), -1);
  call.Declare(0, call.TypeOf(centered ? 0 : 1), shape);
  for (const size_t statistic : {1, 2}) {
    call.Declare(statistic, TypeAttribute(call, "stash_type", DType::kF32),
                 ReducedShape(shape, AxesFrom(axis, shape.size())));
  }
  Normalize(call, call.In(0),
            {.axes = shape.size() - axis,
             .centered = centered,
             .scale = call.In(1),
             .bias = centered ? call.OptionalIn(2) : std::nullopt,
             .mean = centered ? OptionalResult(call, 1) : std::nullopt,
             .rstd = OptionalResult(call, centered ? 2 : 1)},
            call.Result());
}

// A layer norm of [N, groups, C / groups, ...].
void NormalizeGroups(Call& call, int64_t groups) {
  Dims shape = RankedShape(call, 0, 2);
  const Tensor y = ResultLikeInput(call);
  shape[1] = Divide(shape[1], groups);
  shape.insert(shape.begin() + 1, groups);
  const auto affine = [&](size_t input) {
    Dims extents(shape.size() - 1, 1);
    extents[0] = groups;
    // Opset 18 has one value a group, and later ones have one a channel.
    if (ElementCount(call.Shape(input)) != groups) extents[1] = shape[2];
    return Must(Reshape(call.In(input), extents));
  };
  Normalize(call, Must(Reshape(call.In(0), shape)),
            {.axes = shape.size() - 2, .scale = affine(1), .bias = affine(2)},
            Must(Reshape(y, shape)));
}

void LowerInstanceNorm(Call& call) {
  NormalizeGroups(call, std::max<int64_t>(RankedShape(call, 0, 2)[1], 1));
}

void LowerBatchNorm(Call& call) {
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
  Attributes attributes;
  attributes.epsilon = call.Real("epsilon", kEpsilon);
  call.Emit(Op::kBatchNorm, std::move(attributes),
            {Read(with_channels(call.In(0))), Read(call.In(1)),
             Read(call.In(2)), Read(call.In(3)), Read(call.In(4)),
             Write(with_channels(call.Result())), Operand(), Operand()});
}

// A temporary for one number for each slice along the axes.
Tensor PerSlice(Call& call, const Tensor& x, const Dims& axes) {
  Require(IsFloat(x.dtype));
  return call.Temporary(Widened(x.dtype), ReducedShape(x.shape, axes));
}

void LowerLpNorm(Call& call) {
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const Dims axes = CheckAxes({call.Int("axis", -1)}, x.rank());
  const Tensor norm = PerSlice(call, x, axes);
  if (call.Int("p", 2) == 1) {
    Map(call, Function::kAbs, {x}, y);
    Reduce(call, Reduction::kSum, y, axes, norm);
  } else {
    Require(call.Int("p", 2) == 2);
    Reduce(call, Reduction::kNorm2, x, axes, norm);
  }
  // A slice of zeros stays so.
  Map(call, Function::kWhere, {norm, norm, 1}, norm);
  Map(call, Function::kDiv, {x, norm}, y);
}

void LowerMeanVarianceNorm(Call& call) {
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  Dims axes = call.HasAttribute("axes") ? call.Ints("axes") : Dims{0, 2, 3};
  axes = axes.empty() ? AxesFrom(0, x.rank()) : CheckAxes(axes, x.rank());
  const Tensor mean = PerSlice(call, x, axes);
  const Tensor deviation = PerSlice(call, x, axes);
  Reduce(call, Reduction::kMean, x, axes, mean);
  Reduce(call, Reduction::kVariance, x, axes, deviation);
  Map(call, Function::kSqrt, {deviation}, deviation);
  Map(call, Function::kAdd, {deviation, call.Real("epsilon", 1e-9F)},
      deviation);
  ((Pointwise(x) - mean) / deviation).Store(call, y);
}

// The window's sum takes a step for each of its channels.
void LowerLrn(Call& call) {
  constexpr int64_t kMaxWindow = 64;
  const int64_t channels = RankedShape(call, 0, 2)[1];
  const Tensor y = ResultLikeInput(call);
  const Tensor x = call.In(0);
  const int64_t size = call.Int("size");
  Require(IsFloat(y.dtype) && size > 0 && size <= kMaxWindow);
  const Tensor sum = Workspace(call, y);
  Map(call, Function::kMul, {x, x}, sum);
  for (int64_t shift = -((size - 1) / 2); shift <= size / 2; ++shift) {
    const int64_t count = channels - std::abs(shift);
    if (shift == 0 || count <= 0) continue;
    const Tensor from = Slice(x, 1, std::max<int64_t>(shift, 0), count);
    const Tensor to = Slice(sum, 1, std::max<int64_t>(-shift, 0), count);
    Map(call, Function::kMulAdd, {to, from, from}, to);
  }
  const double weight = call.Real("alpha", 1e-4F) / static_cast<double>(size);
  Map(call, Function::kMulAdd, {call.Real("bias", 1), sum, weight}, sum);
  Map(call, Function::kPow, {sum, call.Real("beta", 0.75)}, sum);
  Map(call, Function::kDiv, {x, sum}, y);
}

// The norm of input + skip + bias.
void NormalizeSum(Call& call, bool centered) {
  const Dims& shape = RankedShape(call, 0, 1);
  Dims rows = shape;
  rows.back() = 1;
  DeclareLikeInput(call);
  call.Declare(1, DType::kF32, rows);
  call.Declare(2, DType::kF32, rows);
  call.Declare(3, call.TypeOf(0), shape);
  Require(centered || !call.Wants(1));
  const Tensor sum = call.Result(call.Wants(3) ? 3 : 0);
  Map(call, Function::kAdd, {call.In(0), call.In(1)}, sum);
  if (const std::optional<Tensor> bias = call.OptionalIn(centered ? 4 : 3)) {
    Map(call, Function::kAdd, {sum, *bias}, sum);
  }
  Normalize(call, sum,
            {.centered = centered,
             .default_epsilon = kFusedEpsilon,
             .scale = call.In(2),
             .bias = centered ? call.OptionalIn(3) : std::nullopt,
             .mean = OptionalResult(call, 1),
             .rstd = OptionalResult(call, 2)},
            call.Result());
}

void DeclareEmbedding(Call& call, Type type) {
  const Dims& ids = RankedShape(call, 0, 2, 2);
  const Dims shape = {ids[0], ids[1], RankedShape(call, 2, 2, 2)[1]};
  call.Declare(0, type, shape);
  call.Declare(1, DType::kI32, {ids[0]});
  call.Declare(2, type, shape);
}

// The norm of the sum of word, position and segment embeddings, and the number
// of tokens that the mask keeps.
void LowerEmbedLayerNorm(Call& call) {
  DeclareEmbedding(call, call.TypeOf(2));
  const Tensor sum = call.Result(call.Wants(2) ? 2 : 0);
  GatherRows(call, call.In(2), call.In(0), sum);
  const auto add_rows = [&](size_t table, size_t ids) {
    const Tensor rows = call.Temporary(sum.dtype, sum.shape);
    GatherRows(call, call.In(table), call.In(ids), rows);
    Map(call, Function::kAdd, {sum, rows}, sum);
  };
  if (call.Has(8)) {
    add_rows(3, 8);
  } else {
    Require(RankedShape(call, 3, 2, 2)[0] >= sum.shape[1]);
    Map(call, Function::kAdd, {sum, Slice(call.In(3), 0, 0, sum.shape[1])},
        sum);
  }
  if (call.Has(1)) add_rows(4, 1);
  Normalize(call, sum,
            {.default_epsilon = kFusedEpsilon,
             .scale = call.In(5),
             .bias = call.In(6)},
            call.Result());
  if (!call.Wants(1)) return;
  if (!call.Has(7)) return Fill(call, call.Result(1), 0);
  RankedShape(call, 7, 2, 2);
  Reduce(call, Reduction::kSum, call.In(7), {1}, call.Result(1));
}

}  // namespace

void AddNormRules(Rules& rules) {
  rules.Add("LayerNormalization",
            [](Call& call) { NormalizeLayer(call, /*centered=*/true); });
  // ONNX Runtime keeps the second in the default domain.
  rules.Add("RMSNormalization SimplifiedLayerNormalization",
            [](Call& call) { NormalizeLayer(call, /*centered=*/false); });
  rules.Add("GroupNormalization",
            [](Call& call) { NormalizeGroups(call, call.Int("num_groups")); });
  rules.Add("InstanceNormalization", LowerInstanceNorm);
  rules.Add("BatchNormalization", LowerBatchNorm);
  rules.Add("LpNormalization", LowerLpNorm);
  rules.Add("MeanVarianceNormalization", LowerMeanVarianceNorm);
  rules.Add("LRN", LowerLrn);
  rules.Add("com.microsoft.SkipLayerNormalization",
            [](Call& call) { NormalizeSum(call, /*centered=*/true); });
  rules.Add("com.microsoft.SkipSimplifiedLayerNormalization",
            [](Call& call) { NormalizeSum(call, /*centered=*/false); });
  rules.Add("com.microsoft.EmbedLayerNormalization", LowerEmbedLayerNorm);
  rules.AddPlanned("com.microsoft.QEmbedLayerNormalization",
                   [](Call& call) { DeclareEmbedding(call, DType::kF32); });
  rules.AddPlanned("com.microsoft.GroupNorm com.microsoft.SkipGroupNorm",
                   [](Call& call) {
                     DeclareLikeInput(call);
                     call.Declare(1, call.TypeOf(0), call.Shape(0));
                   });
}

}  // namespace memplan::onnx
