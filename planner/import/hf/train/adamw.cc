#include "planner/import/hf/train/adamw.h"

namespace memplan::hf {

AdamW::AdamW(Pass& pass, const Tensor& settings) : pass_(pass) {
  pass.Enter("optimizer", "adamw");
  pass.set_role(BufferRole::kOptimizer);
  const Tensor steps = pass.New("optimizer.steps", DType::kI64, {},
                                BufferRole::kOptimizer, Space::kState);
  pass.Map(Function::kAdd, {steps, 1}, steps);
  const auto setting = [&](int64_t index) {
    return Pointwise(Select(settings, 0, index));
  };
  const auto factor = [&](const Pointwise& value) {
    return pass.Compute(".factor", MasterType(pass.recipe), {}, value);
  };
  const Pointwise first_bias =
      1 - Pointwise(Function::kPow, {setting(1), steps});
  const Pointwise second_bias(
      Function::kSqrt, {1 - Pointwise(Function::kPow, {setting(2), steps})});
  first_rate_ = factor(1 - setting(1));
  second_rate_ = factor(1 - setting(2));
  decay_ = factor(1 - setting(0) * setting(4));
  step_size_ = factor(setting(0) * second_bias / first_bias);
  epsilon_ = factor(setting(3) * second_bias);
}

void AdamW::Update(const Unit& unit, const Tensor& gradient) {
  pass_.Enter(unit.name, "adamw", "update");
  const Tensor& master = unit.master;
  const auto moment = [&](const char* suffix) {
    return pass_.New(unit.name + suffix, master.dtype, master.shape,
                     BufferRole::kOptimizer, Space::kState);
  };
  const Tensor first = moment(".exp_avg");
  const Tensor second = moment(".exp_avg_sq");
  pass_.Map(Function::kLerp, {first, gradient, first_rate_}, first);
  Pointwise(Function::kLerp, {second, gradient * gradient, second_rate_})
      .Store(pass_, second);
  (master * decay_ -
   step_size_ * first / (Pointwise(Function::kSqrt, {second}) + epsilon_))
      .Store(pass_, master);
}

}  // namespace memplan::hf
