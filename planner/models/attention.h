// The mixer of a transformer: causal grouped-query attention.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/linear.h"

namespace memplan::models {

// What tensor parallelism divides of a mixer. Ranks may share one of `shared`.
struct HeadCounts {
  int64_t heads = 0;
  int64_t shared = 0;
};

// A norm of the queries and of the keys.
enum class QkNorm : uint8_t {
  kNone,
  // Before RoPE, with one weight for all heads.
  kEachHead,
  // Before RoPE, over all heads together.
  kAllHeads,
  // Of each head after RoPE, without a weight.
  kUnweighted,
};

// Queries grow with their position p, by the factor
// 1 + `rate` * log(1 + floor((p + 1) / `period`)).
struct QueryGrowth {
  double rate = 0;
  double period = 1;
};

struct Attention {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::kNone;
  // How many keys a query sees, its own included. 0 is all.
  int64_t window = 0;
  // The same for a decoded token; see WindowRule::kDecodeOnly.
  int64_t decode_window = 0;
  // As in Scores. The scale is by default 1 / sqrt(head_size).
  bool chunked = false;
  std::optional<double> scale;
  double soft_cap = 0;
  bool sinks = false;
  // Indexes DecoderSpec::ropes.
  std::optional<size_t> rope = 0;
  QueryGrowth growth;
  // q_proj then gives each head a query and then as many features, whose
  // sigmoid multiplies the head's result.
  bool gated = false;
  // Values pass an RMS norm without a weight.
  bool value_norm = false;
  // There is no v_proj: values start from what k_proj gives.
  bool values_from_keys = false;
  // An earlier layer whose keys and values it reads instead of making its own.
  std::optional<int64_t> source;

  std::vector<Parameter> Parameters(int64_t layer, int64_t hidden) const;
  Tensor Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
               const std::optional<Tensor>& residual) const;
  int64_t Width() const { return heads * head_size * (gated ? 2 : 1); }
  std::optional<HeadCounts> Heads() const { return {{heads, kv_heads}}; }
  std::string Facts() const;
  // Of what is neither a size, a bias nor a window.
  std::string OptionFacts() const;
};

// [tokens, batch, heads, head_size] as the attention primitive takes it.
inline Tensor HeadsFirst(const Tensor& x) { return Permute(x, {1, 2, 0, 3}); }

}  // namespace memplan::models
