// The modules of a decoder, as one rank computes them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "planner/parallel/rank_builder.h"

namespace memplan::hf {

// RoPE's factors, as [tokens, batch or 1, 1, 2, head_size / 2].
struct Rotation {
  Tensor cosines;
  // Negative in the first half.
  Tensor sines;
};

// Whether RoPE's frequencies depend on how long a row is within --seq.
bool RopeFollowsLength(const Pass& pass);

// `positions` is [tokens, batch or 1]. Rows are `lengths`[batch] long, or
// --seq.
Rotation RotationAt(Pass& pass, const Tensor& positions,
                    const std::optional<Tensor>& lengths = std::nullopt);

// All three, and the result, are [tokens, batch, heads, head_size].
using Attend = std::function<Tensor(int64_t layer, const Tensor& q,
                                    const Tensor& k, const Tensor& v)>;

// As attention takes it.
inline Tensor HeadsFirst(const Tensor& x) { return Permute(x, {1, 2, 0, 3}); }

double AttentionScale(const Config& config);

std::string LayerName(int64_t layer);

// The shape of the hidden state between modules.
Dims HiddenShape(const Pass& pass);

// `ids` is [tokens, batch].
Tensor Embed(Pass& pass, const Tensor& ids);

Tensor DecoderLayer(Pass& pass, int64_t layer, const Tensor& hidden,
                    const Rotation& rotation, const Attend& attend);

// Of all this rank's tokens and its part of the vocabulary, as [tokens, batch,
// vocabulary].
Tensor AllLogits(Pass& pass, const Tensor& hidden);

// The same with one token. `wanted`[batch] numbers it among the `limit` tokens
// of all context-parallel ranks, one rank's after another's.
Tensor LogitsOfToken(Pass& pass, const Tensor& hidden, const Tensor& wanted,
                     int64_t limit);

// `logits` is [..., this rank's vocabulary]. Gives -inf where that is padding.
Tensor WithoutPadding(Pass& pass, const Tensor& logits);

// The id of the first of the largest of logits[batch, this rank's vocabulary].
Tensor BestIds(Pass& pass, const Tensor& logits);

}  // namespace memplan::hf
