#include "planner/models/train/loss.h"

#include "planner/models/layers.h"
#include "planner/parallel/fsdp.h"
#include "schema/decoder_ports.h"

namespace memplan::models {

using decoder_ports::kIgnoredTarget;

Tensor SumOverTokens(DecoderBuilder& build, const Tensor& x) {
  return build.AllReduce(build.AllReduce(x, build.mesh.shard.communicator),
                         build.mesh.dp.communicator);
}

Tensor RealTargets(DecoderBuilder& build, const Tensor& targets,
                   const Tensor& positions) {
  if (build.tokens.local * build.mesh.cp.size == build.tokens.count)
    return targets;
  return build.Compute(".targets", DType::kI64, targets.shape,
                       Choose(Transpose(positions, 0, 1) < build.tokens.count,
                              targets, kIgnoredTarget));
}

Tensor WeightOfTarget(DecoderBuilder& build, const Tensor& targets) {
  const Tensor count = build.New(".count", DType::kI64, {});
  build.Reduce(
      Reduction::kSum,
      build.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool),
      {0, 1}, count);
  return build.Compute(
      ".weight", AccumulatorType(build.recipe.dtype), {},
      1 / Pointwise(Function::kMaximum, {SumOverTokens(build, count), 1}));
}

Tensor AddLoss(DecoderBuilder& build, const Tensor& logits,
               const Tensor& targets, const Tensor& weight,
               const Tensor& total) {
  build.Enter("loss", "cross_entropy");
  const ProcessGroup& tp = build.mesh.tp;
  const DType wide = AccumulatorType(build.recipe.dtype);
  const int64_t width = logits.shape[2];
  const auto over_vocabulary = [&](Reduction reduction, const Tensor& x) {
    const Tensor own = build.New(".per_token", wide, targets.shape);
    build.Reduce(reduction, x, {2}, own);
    return build.AllReduce(own, tp.communicator, reduction);
  };
  const Tensor counts =
      build.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool);
  const Tensor wanted =
      build.Apply(Function::kWhere, {counts, targets, 0}, DType::kI64);
  const Tensor first = build.ValueOf(tp.member, width);
  const Tensor real = WithoutPadding(build, logits);
  const Tensor chosen =
      build.AllReduce(build.TakeOwn(real, wanted, first, build.spec.vocabulary),
                      tp.communicator);
  const Tensor largest = over_vocabulary(Reduction::kMax, real);
  const Tensor odds =
      build.Compute(".odds", wide, logits.shape,
                    {Function::kExp, {real - Unsqueeze(largest, 2)}});
  const Tensor sum = over_vocabulary(Reduction::kSum, odds);

  const Tensor share = build.Apply(Function::kWhere, {counts, weight, 0}, wide);
  const Tensor each = build.Compute(
      ".per_token", wide, targets.shape,
      share * (Pointwise(Function::kLog, {sum}) + (largest - chosen)));
  const Tensor own = build.Temporary(wide, {});
  build.Reduce(Reduction::kSum, each, {0, 1}, own);
  build.Map(Function::kAdd, {total, own}, total);

  // A vocabulary has at most 2^24 ids, which f32 holds exactly.
  const Tensor column = build.Count(width);
  const Pointwise is_target(Function::kEq,
                            {column + first, Unsqueeze(wanted, 2)});
  build.Enter("lm_head", "cross_entropy_backward", "grad");
  return build.Compute(
      "", logits.dtype, logits.shape,
      (odds / Unsqueeze(sum, 2) - is_target) * Unsqueeze(share, 2));
}

}  // namespace memplan::models
