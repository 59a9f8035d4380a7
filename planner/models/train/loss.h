// Cross-entropy, over a vocabulary that tensor-parallel ranks divide.
#pragma once

#include "planner/parallel/rank_builder.h"

namespace memplan::hf {

// A target that does not count.
inline constexpr int64_t kIgnoredTarget = -100;

// Sums over the ranks that have other tokens.
Tensor SumOverTokens(Pass& pass, const Tensor& x);

// `targets` is [rows, this rank's tokens], at `positions`[tokens, 1]. Gives
// them with the sequence's padding ignored.
Tensor RealTargets(Pass& pass, const Tensor& targets, const Tensor& positions);

// One over the number of targets that count, on all ranks together.
Tensor WeightOfTarget(Pass& pass, const Tensor& targets);

// Adds `weight` times the loss of logits[tokens, batch, vocabulary] against
// targets[tokens, batch] to `total`. Gives the logits' gradient, in closed
// form: the probabilities, less one at the target.
Tensor AddLoss(Pass& pass, const Tensor& logits, const Tensor& targets,
               const Tensor& weight, const Tensor& total);

}  // namespace memplan::hf
