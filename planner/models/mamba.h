// Mamba-2: a recurrent mixer whose state decays and gains each token's value.
// Its C, B and x are the queries, keys and values, and its dt the step sizes.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/recurrent_mixer.h"

namespace memplan::models {

struct Mamba : RecurrentMixer {
  // Bounds on the step sizes. As in transformers, they bind a prompt or a whole
  // sequence, and not a decoded token.
  double least_step = 0;
  double most_step = std::numeric_limits<double>::infinity();

  bool bounds_steps() const {
    return least_step > 0 || most_step < std::numeric_limits<float>::max();
  }

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  std::string Facts() const;
};

}  // namespace memplan::models
