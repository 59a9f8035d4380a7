// The mixer of a transformer: causal grouped-query attention with RoPE.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/models/linear.h"

namespace memplan::models {

struct Attention {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  // An RMS norm over each head of the queries and of the keys.
  bool qk_norm = false;
  // How many keys a query sees, its own included. 0 is all.
  int64_t window = 0;
  // The same for a decoded token; see WindowRule::kDecodeOnly.
  int64_t decode_window = 0;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  // Without caches, leaves a node for ExpandRings.
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const Tensor& residual) const;
  int64_t Width() const { return heads * head_size; }
};

// [tokens, batch, heads, head_size] as the attention primitive takes it.
inline Tensor HeadsFirst(const Tensor& x) { return Permute(x, {1, 2, 0, 3}); }

}  // namespace memplan::models
