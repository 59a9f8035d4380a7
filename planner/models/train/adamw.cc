#include "planner/models/train/adamw.h"

#include "schema/decoder_ports.h"

namespace memplan::models {

void StepAdamW(RankBuilder& build, const Tensor& settings,
               const std::vector<FsdpUnit>& units,
               llvm::function_ref<Tensor(size_t)> gradient_of) {
  using enum decoder_ports::AdamWElement;
  build.Enter("optimizer", "adamw");
  build.set_role(BufferRole::kOptimizer);
  const Tensor steps = build.New(decoder_ports::kStepCounter, DType::kI64, {},
                                 BufferRole::kOptimizer, Space::kState);
  build.Map(Function::kAdd, {steps, 1}, steps);
  const auto setting = [&](int64_t index) {
    return Pointwise(Select(settings, 0, index));
  };
  const auto factor = [&](const Pointwise& value) {
    return build.Compute(".factor", units[0].master.dtype, {}, value);
  };
  const Pointwise first_bias =
      1 - Pointwise(Function::kPow, {setting(kBeta1), steps});
  const Pointwise second_bias(
      Function::kSqrt,
      {1 - Pointwise(Function::kPow, {setting(kBeta2), steps})});
  const Tensor first_rate = factor(1 - setting(kBeta1));
  const Tensor second_rate = factor(1 - setting(kBeta2));
  const Tensor decay =
      factor(1 - setting(kLearningRate) * setting(kWeightDecay));
  const Tensor step_size =
      factor(setting(kLearningRate) * second_bias / first_bias);
  const Tensor epsilon = factor(setting(kEpsilon) * second_bias);
  for (size_t i = 0; i < units.size(); ++i) {
    const FsdpUnit& unit = units[i];
    const Tensor gradient = gradient_of(i);
    build.Enter(unit.name, "adamw", "update");
    const Tensor& master = unit.master;
    const auto moment = [&](const char* suffix) {
      return build.New(unit.name + suffix, master.dtype, master.shape,
                       BufferRole::kOptimizer, Space::kState);
    };
    const Tensor first = moment(decoder_ports::kFirstMomentSuffix);
    const Tensor second = moment(decoder_ports::kSecondMomentSuffix);
    build.Map(Function::kLerp, {first, gradient, first_rate}, first);
    Pointwise(Function::kLerp, {second, gradient * gradient, second_rate})
        .Store(build, second);
    (master * decay -
     step_size * first / (Pointwise(Function::kSqrt, {second}) + epsilon))
        .Store(build, master);
  }
}

}  // namespace memplan::models
