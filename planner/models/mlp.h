// The feed-forward block down(activation(gate(x)) * up(x)).
#pragma once

#include <cstdint>
#include <vector>

#include "planner/models/linear.h"

namespace memplan::models {

struct GatedMlp {
  int64_t intermediate = 0;
  Function activation = Function::kSilu;
  bool biased = false;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const Tensor& residual) const;
  int64_t Width() const { return intermediate; }
};

}  // namespace memplan::models
