// Per-layer embeddings: each layer has an input of its own for every token,
// which it mixes into the hidden state after its blocks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/models/mlp.h"

namespace memplan::models {

struct DecoderSpec;

struct LayerInputs {
  int64_t vocabulary = 0;
  // Of one layer's input.
  int64_t width = 0;
  Activation activation;

  // Those of the layers too.
  std::vector<Parameter> Parameters(const DecoderSpec& spec) const;
  // [layers, the hidden state's rows, width], from the ids and their embedding.
  Tensor Make(DecoderBuilder& build, const Tensor& ids,
              const Tensor& embedded) const;
  // `input` is the layer's own.
  Tensor MixIn(DecoderBuilder& build, int64_t layer, const Tensor& hidden,
               const Tensor& input) const;
  std::string Facts() const;
};

}  // namespace memplan::models
