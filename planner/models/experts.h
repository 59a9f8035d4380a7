// A feed-forward block of many MLPs, of which each token passes through a few.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/mlp.h"
#include "planner/models/router.h"

namespace memplan::models {

// Under a layer's "mlp" its modules are "gate" (the router), "experts",
// "shared_experts", "shared_expert_gate" and "fc1_" and "fc2_latent_proj".
struct Experts {
  Router router;
  // Each of the routed ones.
  Mlp expert;
  // Whether a choice's weight multiplies the expert's input, not its result.
  // Such experts have a gate and no biases.
  bool weights_input = false;
  // One that every token passes through.
  std::optional<Mlp> shared;
  // Whether the sigmoid of one more logit multiplies its result, which then has
  // no bias.
  bool shared_gate = false;
  // The routed ones work on so many features, between two projections. 0 is the
  // hidden state's own.
  int64_t latent = 0;
  bool latent_bias = false;
  // As in Gemma 4: the block's input is not normed, and the shared and the
  // routed experts each have a norm before and after them.
  bool own_norms = false;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  int64_t Width() const;
  std::string Facts() const;
};

}  // namespace memplan::models
