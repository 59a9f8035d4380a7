// Multi-head latent attention: all heads' keys and values are projections of
// one short vector for each token, and only that is cached.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/attention.h"
#include "planner/models/cache.h"
#include "planner/models/indexer.h"

namespace memplan::models {

struct LatentAttention {
  int64_t heads = 0;
  // Of the vector that the queries come from. 0 if they come from the input.
  int64_t query_rank = 0;
  // Of the vector that the keys and values come from.
  int64_t rank = 0;
  // A query or key has `plain_size` features and then `rope_size` that RoPE
  // turns. All heads' keys have the same of the latter.
  int64_t plain_size = 0;
  int64_t rope_size = 0;
  int64_t value_size = 0;
  // Of the projections to the two vectors, and of the output.
  bool biased = false;
  double scale = 1;
  // Indexes DecoderSpec::ropes.
  size_t rope = 0;
  // Selects the keys that each query sees. Needs a `query_rank`.
  std::optional<Indexer> indexer;
  // An earlier layer whose indexer selects for this one too.
  std::optional<int64_t> source;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  int64_t Width() const;
  std::optional<HeadCounts> Heads() const { return {{heads, heads}}; }
  std::string Facts() const;

  LatentCache cache() const {
    return {rank + rope_size, indexer ? indexer->head_size : 0};
  }
};

}  // namespace memplan::models
