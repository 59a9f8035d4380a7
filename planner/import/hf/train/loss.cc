#include "planner/import/hf/train/loss.h"

#include "planner/import/hf/layers.h"
#include "planner/import/hf/train/units.h"

namespace memplan::hf {

Tensor SumOverTokens(Pass& pass, const Tensor& x) {
  return pass.AllReduce(pass.AllReduce(x, pass.mesh.shard.communicator),
                        pass.mesh.dp.communicator);
}

Tensor RealTargets(Pass& pass, const Tensor& targets, const Tensor& positions) {
  if (pass.tokens.local * pass.mesh.cp.size == pass.tokens.count)
    return targets;
  return pass.Compute(".targets", DType::kI64, targets.shape,
                      Choose(Transpose(positions, 0, 1) < pass.tokens.count,
                             targets, kIgnoredTarget));
}

Tensor WeightOfTarget(Pass& pass, const Tensor& targets) {
  const Tensor count = pass.New(".count", DType::kI64, {});
  pass.Reduce(
      Reduction::kSum,
      pass.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool),
      {0, 1}, count);
  return pass.Compute(
      ".weight", MasterType(pass.recipe), {},
      1 / Pointwise(Function::kMaximum, {SumOverTokens(pass, count), 1}));
}

Tensor AddLoss(Pass& pass, const Tensor& logits, const Tensor& targets,
               const Tensor& weight, const Tensor& total) {
  pass.Enter("loss", "cross_entropy");
  const Axis& tp = pass.mesh.tp;
  const DType wide = MasterType(pass.recipe);
  const int64_t width = logits.shape[2];
  const auto over_vocabulary = [&](Reduction reduction, const Tensor& x) {
    const Tensor own = pass.New(".per_token", wide, targets.shape);
    pass.Reduce(reduction, x, {2}, own);
    return pass.AllReduce(own, tp.communicator, reduction);
  };
  const Tensor counts =
      pass.Apply(Function::kNe, {targets, kIgnoredTarget}, DType::kBool);
  const Tensor wanted =
      pass.Apply(Function::kWhere, {counts, targets, 0}, DType::kI64);
  const Tensor first = pass.ValueOf(tp.member, width);
  const Tensor real = WithoutPadding(pass, logits);
  const Tensor chosen =
      pass.AllReduce(pass.TakeOwn(real, wanted, first, pass.config.vocabulary),
                     tp.communicator);
  const Tensor largest = over_vocabulary(Reduction::kMax, real);
  const Tensor odds =
      pass.Compute(".odds", wide, logits.shape,
                   {Function::kExp, {real - Unsqueeze(largest, 2)}});
  const Tensor sum = over_vocabulary(Reduction::kSum, odds);

  const Tensor share = pass.Apply(Function::kWhere, {counts, weight, 0}, wide);
  const Tensor each = pass.Compute(
      ".per_token", wide, targets.shape,
      share * (Pointwise(Function::kLog, {sum}) + (largest - chosen)));
  const Tensor own = pass.Temporary(wide, {});
  pass.Reduce(Reduction::kSum, each, {0, 1}, own);
  pass.Map(Function::kAdd, {total, own}, total);

  // A vocabulary has at most 2^24 ids, which f32 holds exactly.
  const Tensor column = pass.Count(width);
  const Pointwise is_target(Function::kEq,
                            {column + first, Unsqueeze(wanted, 2)});
  pass.Enter("lm_head", "cross_entropy_backward", "grad");
  return pass.Compute(
      "", logits.dtype, logits.shape,
      (odds / Unsqueeze(sum, 2) - is_target) * Unsqueeze(share, 2));
}

}  // namespace memplan::hf
