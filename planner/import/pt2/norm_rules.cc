// Layer, RMS, group, instance, batch and weight norm.

#include <cfloat>

#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// A saved statistic, if the operator returns one that is not a placeholder.
OptionalTensor Statistic(AtenCall& call, size_t index) {
  if (index >= call.result_count() ||
      ElementCount(call.Expected(index).shape) == 0) {
    return {};
  }
  return call.Result(index);
}

NormOptions NormOptionsOf(AtenCall& call, bool centered,
                          double default_epsilon) {
  return {.centered = centered,
          .epsilon = call.Real("eps", default_epsilon),
          .weight = call.OptionalIn("weight"),
          .bias = call.OptionalIn("bias"),
          .mean = centered ? Statistic(call, 1) : std::nullopt,
          .rstd = Statistic(call, centered ? 2 : 1)};
}

void LayerNorm(AtenCall& call, bool centered, double default_epsilon) {
  const Tensor x = call.In(0);
  const Dims shape = call.Ints("normalized_shape");
  NormOptions options = NormOptionsOf(call, centered, default_epsilon);
  options.axes = shape.size();
  if (options.weight) options.weight = ViewAs(*options.weight, shape);
  if (options.bias) options.bias = ViewAs(*options.bias, shape);
  call.Norm(x, ViewAs(call.Result(), x.shape), options);
}

void GroupNorm(AtenCall& call, int64_t groups) {
  call.GroupNorm(call.In(0), groups, call.Result(),
                 NormOptionsOf(call, /*centered=*/true, 1e-5));
}

void BatchNormWith(AtenCall& call, bool training, const OptionalTensor& mean,
                   const OptionalTensor& variance) {
  const Tensor x = call.In(0);
  // PyTorch then leaves the statistics alone, and ignores their shapes.
  if (ElementCount(x.shape) == 0) return call.Fill(call.Result(), 0);
  call.BatchNorm(x, call.Result(),
                 {.weight = call.OptionalIn("weight"),
                  .bias = call.OptionalIn("bias"),
                  .running_mean = mean,
                  .running_variance = variance,
                  .epsilon = call.Real("eps", 1e-5),
                  .training = training,
                  .momentum = call.Real("momentum", 0.1),
                  .mean = Statistic(call, 1),
                  .rstd = Statistic(call, 2)});
}

void BatchNorm(AtenCall& call, bool training) {
  BatchNormWith(call, training, call.OptionalIn("running_mean"),
                call.OptionalIn("running_var"));
}

// The new running statistics are the last two results.
void LowerFunctionalBatchNorm(AtenCall& call) {
  Require(call.result_count() >= 5);
  const Tensor mean = call.Result(call.result_count() - 2);
  const Tensor variance = call.Result(call.result_count() - 1);
  call.Copy(call.In("running_mean"), mean);
  call.Copy(call.In("running_var"), variance);
  BatchNormWith(call, call.Flag("training", true), mean, variance);
}

// v * g / |v|, where the norm spans every axis but `dim`. To PyTorch, -1 means
// all of them.
void LowerWeightNorm(AtenCall& call) {
  const Tensor v = call.In(0);
  Require(v.rank() > 0);
  Dims axes = AxesFrom(0, v.rank());
  if (call.Int("dim", 0) != -1) {
    axes.erase(axes.begin() + call.Axis("dim", v.rank(), 0));
  }
  const Tensor norm =
      call.Temporary(AccumulatorType(v.dtype), ReducedShape(v.shape, axes));
  call.Reduce(Reduction::kNorm2, v, axes, norm);
  const Tensor scale =
      call.Apply(Function::kDiv, {call.In(1), norm}, norm.dtype);
  call.Map(Function::kMul, {v, scale}, call.Result());
}

}  // namespace

void AddNormRules(Rules& rules) {
  rules.Add("layer_norm native_layer_norm", LayerNorm, /*centered=*/true, 1e-5);
  rules.Add("rms_norm _fused_rms_norm", [](AtenCall& call) {
    LayerNorm(call, /*centered=*/false,
              call.In(0).dtype == DType::kF64 ? DBL_EPSILON : FLT_EPSILON);
  });
  rules.Add("group_norm",
            [](AtenCall& call) { GroupNorm(call, call.Int("num_groups")); });
  rules.Add("native_group_norm",
            [](AtenCall& call) { GroupNorm(call, call.Int("group")); });
  rules.Add("instance_norm", [](AtenCall& call) {
    if (!call.Flag("use_input_stats")) return BatchNorm(call, false);
    Require(!call.Has("running_mean") && !call.Has("running_var") &&
            call.In(0).rank() >= 2);
    GroupNorm(call, call.In(0).shape[1]);
  });
  rules.Add(
      "batch_norm native_batch_norm _native_batch_norm_legit "
      "_native_batch_norm_legit_no_training _batch_norm_no_update",
      [](AtenCall& call) { BatchNorm(call, call.Flag("training")); });
  rules.Add("_weight_norm", LowerWeightNorm);
  rules.Add("_batch_norm_with_update", BatchNorm, /*training=*/true);
  rules.Add(
      "_native_batch_norm_legit_functional _batch_norm_with_update_functional",
      LowerFunctionalBatchNorm);
}

}  // namespace memplan::pt2
