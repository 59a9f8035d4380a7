// Layer, RMS, group, instance and batch norm.

#include <cfloat>

#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// A saved statistic, if the operator returns one that is not a placeholder.
Operand Statistic(Call& call, size_t index, llvm::ArrayRef<int64_t> shape) {
  if (index >= call.result_count() ||
      ElementCount(call.Expected(index).shape) == 0) {
    return {};
  }
  return Write(Must(Reshape(call.Result(index), shape)));
}

// Over the last `axes` axes of `x`. Weight and bias are read as `affine_shape`.
void Normalize(Call& call, const Tensor& x, size_t axes,
               const Dims& affine_shape, bool centered, double epsilon) {
  Require(axes <= x.rank());
  const auto affine = [&](const char* name) -> Operand {
    if (!call.Has(name)) return {};
    const Tensor parameter = Must(Reshape(call.In(name), affine_shape));
    return Read(Must(Broadcast(parameter, x.shape)));
  };
  Attributes attributes;
  attributes.axes = static_cast<uint8_t>(axes);
  attributes.centered = centered;
  attributes.epsilon = call.Real("eps", epsilon);
  const auto rows = llvm::ArrayRef<int64_t>(x.shape).drop_back(axes);
  call.Emit(Op::kNorm, std::move(attributes),
            {Read(x), affine("weight"), affine("bias"),
             Write(Must(Reshape(call.Result(), x.shape))),
             centered ? Statistic(call, 1, rows) : Operand(),
             Statistic(call, centered ? 2 : 1, rows)});
}

void LowerLayerNorm(Call& call) {
  const Dims shape = call.Ints("normalized_shape");
  Normalize(call, call.In(0), shape.size(), shape, /*centered=*/true, 1e-5);
}

void LowerRmsNorm(Call& call) {
  const Tensor x = call.In(0);
  const Dims shape = call.Ints("normalized_shape");
  Normalize(call, x, shape.size(), shape, /*centered=*/false,
            x.dtype == DType::kF64 ? DBL_EPSILON : FLT_EPSILON);
}

// A layer norm of [N, groups, C / groups, ...].
void GroupNorm(Call& call, int64_t groups) {
  const Tensor x = call.In(0);
  Require(x.rank() >= 2 && groups > 0);
  Dims shape = x.shape;
  shape[1] /= groups;
  shape.insert(shape.begin() + 1, groups);
  Dims affine_shape(x.rank(), 1);
  affine_shape[0] = groups;
  affine_shape[1] = shape[2];
  Normalize(call, Must(Reshape(x, shape)), x.rank() - 1, affine_shape,
            /*centered=*/true, 1e-5);
}

void BatchNorm(Call& call, bool training, const std::optional<Tensor>& mean,
               const std::optional<Tensor>& variance) {
  const Tensor x = call.In(0);
  // PyTorch then leaves the statistics alone, and ignores their shapes.
  if (ElementCount(x.shape) == 0) return Fill(call, call.Result(), 0);
  Require(x.rank() >= 2);
  Attributes attributes;
  attributes.training = training;
  attributes.momentum = call.Real("momentum", 0.1);
  attributes.epsilon = call.Real("eps", 1e-5);
  const Access access = training ? Access::kUpdate : Access::kRead;
  call.Emit(
      Op::kBatchNorm, std::move(attributes),
      {Read(x), Optional(call.OptionalIn("weight")),
       Optional(call.OptionalIn("bias")), Optional(mean, access),
       Optional(variance, access), Write(call.Result()),
       Statistic(call, 1, {x.shape[1]}), Statistic(call, 2, {x.shape[1]})});
}

void BatchNorm(Call& call, bool training) {
  BatchNorm(call, training, call.OptionalIn("running_mean"),
            call.OptionalIn("running_var"));
}

// The new running statistics are the last two results.
void LowerFunctionalBatchNorm(Call& call) {
  Require(call.result_count() >= 5);
  const Tensor mean = call.Result(call.result_count() - 2);
  const Tensor variance = call.Result(call.result_count() - 1);
  Copy(call, call.In("running_mean"), mean);
  Copy(call, call.In("running_var"), variance);
  BatchNorm(call, call.Flag("training", true), mean, variance);
}

void LowerInstanceNorm(Call& call) {
  if (!call.Flag("use_input_stats")) return BatchNorm(call, false);
  Require(!call.Has("running_mean") && !call.Has("running_var") &&
          call.In(0).rank() >= 2);
  GroupNorm(call, call.In(0).shape[1]);
}

}  // namespace

void AddNormRules(Rules& rules) {
  rules.Add("layer_norm native_layer_norm", LowerLayerNorm);
  rules.Add("rms_norm _fused_rms_norm", LowerRmsNorm);
  rules.Add("group_norm",
            [](Call& call) { GroupNorm(call, call.Int("num_groups")); });
  rules.Add("native_group_norm",
            [](Call& call) { GroupNorm(call, call.Int("group")); });
  rules.Add("instance_norm", LowerInstanceNorm);
  rules.Add(
      "batch_norm native_batch_norm _native_batch_norm_legit "
      "_native_batch_norm_legit_no_training _batch_norm_no_update",
      [](Call& call) { BatchNorm(call, call.Flag("training")); });
  rules.Add("_batch_norm_with_update",
            [](Call& call) { BatchNorm(call, true); });
  rules.Add(
      "_native_batch_norm_legit_functional _batch_norm_with_update_functional",
      LowerFunctionalBatchNorm);
}

}  // namespace memplan::pt2
