// AdamW, as PyTorch has it, with weight decay on every parameter.
#pragma once

#include "planner/models/decoder_builder.h"
#include "planner/parallel/fsdp.h"

namespace memplan::models {

// Borrows the builder.
class AdamW {
 public:
  // `settings` is the port decoder_ports::kAdamW. Counts the step, in state.
  AdamW(DecoderBuilder& build, const Tensor& settings);

  void Update(const FsdpUnit& unit, const Tensor& gradient);

 private:
  DecoderBuilder& build_;
  // The same for every parameter of a step.
  Tensor first_rate_;
  Tensor second_rate_;
  Tensor decay_;
  Tensor step_size_;
  Tensor epsilon_;
};

}  // namespace memplan::models
