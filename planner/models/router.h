// Chooses a few experts for each token, and gives each choice a weight.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/parallel/sharding.h"

namespace memplan::models {

class DecoderBuilder;

// Both are [tokens, choices]. The weights have the type of the tokens.
struct Routing {
  Tensor choices;
  Tensor weights;
};

// What turns a token's logits, one for each expert, into scores.
enum class Scoring : uint8_t { kSoftmax, kSigmoid };

// Only the experts of a token's `kept` best groups can be chosen. A group is as
// good as the sum of its `leaders` best scores.
struct ExpertGroups {
  int64_t count = 1;
  int64_t kept = 1;
  int64_t leaders = 1;
};

struct Router {
  int64_t experts = 0;
  int64_t chosen = 0;
  Scoring scoring = Scoring::kSoftmax;
  // Whether a token's weights are made to add up to 1, before any scale.
  bool normalized = true;
  double scale = 1;
  ExpertGroups groups;
  // Whether the logits have a bias.
  bool biased = false;
  // Whether a buffer is added to the scores, for the choice alone.
  bool corrected = false;
  // Whether its matrix and logits have at least 32 bits.
  bool wide = false;
  // As in Gemma 4: it norms its input, and learns a scale for each feature and
  // for each expert.
  bool learns_scales = false;

  std::vector<Parameter> Parameters(const std::string& module,
                                    int64_t hidden) const;
  // Every rank that has x[tokens, hidden] makes the same choices. The matrix is
  // never quantised.
  Routing Build(DecoderBuilder& build, const std::string& module,
                const Tensor& x) const;
  std::string Facts() const;
};

}  // namespace memplan::models
