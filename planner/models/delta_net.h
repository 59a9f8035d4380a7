// The gated delta net: a recurrent mixer whose state decays, and whose tokens
// each correct what it recalls for their key.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/recurrent_mixer.h"

namespace memplan::models {

struct DeltaNet : RecurrentMixer {
  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  std::string Facts() const { return " delta_net" + SharedFacts(); }
};

}  // namespace memplan::models
