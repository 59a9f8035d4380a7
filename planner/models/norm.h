// A decoder's norms, and where a layer has them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/parallel/sharding.h"

namespace memplan::models {

class DecoderBuilder;

struct Norm {
  double epsilon = 0;
  // A layer norm with a bias. Otherwise it is an RMS norm.
  bool centered = false;
  // Whether it multiplies by one more than its weight.
  bool offset = false;
  bool weighted = true;

  Norm Unweighted() const { return {.epsilon = epsilon, .weighted = false}; }

  std::vector<Parameter> Parameters(const std::string& module,
                                    int64_t features) const;
  // Over the last axis. The result is new unless `y` is given.
  Tensor Build(DecoderBuilder& build, const std::string& module,
               const Tensor& x, std::optional<Tensor> y = std::nullopt) const;
  // An RMS norm over features of which each tensor-parallel rank has a part, in
  // the last axis of `x`. `weight` says how they are divided.
  Tensor BuildAcrossRanks(DecoderBuilder& build, const Parameter& weight,
                          const Tensor& x) const;
  std::string Facts() const;
};

// The modules of the norms around one block, or null where it has none. The one
// after it precedes the sum with the residual.
struct BlockNorms {
  const char* before = nullptr;
  const char* after = nullptr;

  std::string Facts() const;
};

struct NormPlacement {
  BlockNorms mixer = {"input_layernorm"};
  BlockNorms feed_forward = {"post_attention_layernorm"};
};

}  // namespace memplan::models
