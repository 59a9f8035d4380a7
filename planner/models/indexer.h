// The indexer of sparse attention: small heads that score all earlier tokens,
// so that a query attends only to the best of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/parallel/sharding.h"

namespace memplan::models {

class DecoderBuilder;

// Every tensor-parallel rank does all of its work.
struct Indexer {
  int64_t heads = 0;
  int64_t head_size = 0;
  // The most keys that a query sees.
  int64_t kept = 0;
  // Indexes DecoderSpec::ropes.
  size_t rope = 0;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden,
                                    int64_t query_rank) const;
  // Gives Scores::selected. Keys come from the layer's input `x`, and queries
  // from `query_latents`.
  Tensor SelectKeys(DecoderBuilder& build, int64_t layer, const Tensor& x,
                    const Tensor& query_latents) const;
  std::string Facts() const;
};

}  // namespace memplan::models
