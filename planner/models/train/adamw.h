// AdamW, as PyTorch has it, with weight decay on every parameter.
#pragma once

#include "planner/parallel/rank_builder.h"
#include "planner/models/train/trained_parameters.h"

namespace memplan::hf {

// Borrows the pass.
class AdamW {
 public:
  // `settings` holds the learning rate, beta1, beta2, epsilon and the weight
  // decay, as f64. Counts the step, in state.
  AdamW(Pass& pass, const Tensor& settings);

  void Update(const Unit& unit, const Tensor& gradient);

 private:
  Pass& pass_;
  // The same for every parameter of a step.
  Tensor first_rate_;
  Tensor second_rate_;
  Tensor decay_;
  Tensor step_size_;
  Tensor epsilon_;
};

inline constexpr int64_t kAdamWSettings = 5;

}  // namespace memplan::hf
