// Low-rank adapters of routed experts, each of which has factors of its own.
#pragma once

#include "planner/models/linear.h"

namespace memplan::models {

// As WithAdapter of a linear layer, for the `y` that Project gives. Gate and up
// share an A of twice the rank, as in PEFT.
Tensor WithAdapter(DecoderBuilder& build, const RoutedLinear& layer,
                   const Tensor& x, const Tensor& choices, const Tensor& y);

}  // namespace memplan::models
