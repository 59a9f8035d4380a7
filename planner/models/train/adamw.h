// AdamW, as PyTorch has it, with weight decay on every parameter.
#pragma once

#include "planner/parallel/fsdp.h"

namespace memplan::models {

// Updates each unit by `gradient_of` its number, and counts the step in state.
// `settings` is the port decoder_ports::kAdamW.
void StepAdamW(RankBuilder& build, const Tensor& settings,
               const std::vector<FsdpUnit>& units,
               llvm::function_ref<Tensor(size_t)> gradient_of);

}  // namespace memplan::models
