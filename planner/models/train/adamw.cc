#include "planner/models/train/adamw.h"

#include "schema/decoder_ports.h"

namespace memplan::models {

AdamW::AdamW(DecoderBuilder& build, const Tensor& settings) : build_(build) {
  using enum decoder_ports::AdamWElement;
  build.Enter("optimizer", "adamw");
  build.set_role(BufferRole::kOptimizer);
  const Tensor steps = build.New(decoder_ports::kStepCounter, DType::kI64, {},
                                 BufferRole::kOptimizer, Space::kState);
  Map(build, Function::kAdd, {steps, 1}, steps);
  const auto setting = [&](int64_t index) {
    return Pointwise(Select(settings, 0, index));
  };
  const auto factor = [&](const Pointwise& value) {
    return build.Compute(".factor", MasterType(build.recipe.dtype), {}, value);
  };
  const Pointwise first_bias =
      1 - Pointwise(Function::kPow, {setting(kBeta1), steps});
  const Pointwise second_bias(
      Function::kSqrt,
      {1 - Pointwise(Function::kPow, {setting(kBeta2), steps})});
  first_rate_ = factor(1 - setting(kBeta1));
  second_rate_ = factor(1 - setting(kBeta2));
  decay_ = factor(1 - setting(kLearningRate) * setting(kWeightDecay));
  step_size_ = factor(setting(kLearningRate) * second_bias / first_bias);
  epsilon_ = factor(setting(kEpsilon) * second_bias);
}

void AdamW::Update(const FsdpUnit& unit, const Tensor& gradient) {
  build_.Enter(unit.name, "adamw", "update");
  const Tensor& master = unit.master;
  const auto moment = [&](const char* suffix) {
    return build_.New(unit.name + suffix, master.dtype, master.shape,
                      BufferRole::kOptimizer, Space::kState);
  };
  const Tensor first = moment(decoder_ports::kFirstMomentSuffix);
  const Tensor second = moment(decoder_ports::kSecondMomentSuffix);
  Map(build_, Function::kLerp, {first, gradient, first_rate_}, first);
  Pointwise(Function::kLerp, {second, gradient * gradient, second_rate_})
      .Store(build_, second);
  (master * decay_ -
   step_size_ * first / (Pointwise(Function::kSqrt, {second}) + epsilon_))
      .Store(build_, master);
}

}  // namespace memplan::models
