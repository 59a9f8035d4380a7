// Cross-entropy, over a vocabulary that tensor-parallel ranks divide.
#pragma once

#include "planner/models/decoder_builder.h"

namespace memplan::models {

// Sums over the ranks that have other tokens.
Tensor SumOverTokens(DecoderBuilder& build, const Tensor& x);

// `targets` is [rows, this rank's tokens], at `positions`[tokens, 1]. Gives
// them with the sequence's padding ignored.
Tensor RealTargets(DecoderBuilder& build, const Tensor& targets,
                   const Tensor& positions);

// One over the number of targets that count, on all ranks together.
Tensor WeightOfTarget(DecoderBuilder& build, const Tensor& targets);

// Adds `weight` times the loss of logits[tokens, batch, vocabulary] against
// targets[tokens, batch] to `total`. Gives the logits' gradient, in closed
// form: the probabilities, less one at the target.
Tensor AddLoss(DecoderBuilder& build, const Tensor& logits,
               const Tensor& targets, const Tensor& weight,
               const Tensor& total);

}  // namespace memplan::models
