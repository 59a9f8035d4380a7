// Low-rank adapters over frozen weights: a linear layer gives
// x W^T + alpha / rank * x A^T B^T, and only A and B are trained.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "planner/models/linear.h"

namespace memplan::models {

struct Lora {
  // 0 if all weights are trained.
  int64_t rank = 0;
  double alpha = 0;
  // As --lora-targets has them. Empty for the default.
  std::vector<std::string> targets;
  // The modules that the targets choose, each with the one whose A it uses:
  // itself, or the first of those that transformers has as one matrix.
  std::map<std::string, std::string> adapted;

  // For the fingerprint.
  std::string Facts() const;
};

// `y` is this rank's product of `x` with the layer's matrix. Adds that with its
// adapter, if it has one.
Tensor WithAdapter(DecoderBuilder& build, const Linear& layer, const Tensor& x,
                   const Tensor& y);
// Likewise for routed experts, each of which has factors of its own. Gate and
// up share an A of twice the rank, as in PEFT.
Tensor WithAdapter(DecoderBuilder& build, const RoutedLinear& layer,
                   const Tensor& x, const Tensor& choices, const Tensor& y);

bool IsOfAdapter(const Graph& graph, const Node& node);

}  // namespace memplan::models
