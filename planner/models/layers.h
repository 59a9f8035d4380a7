// A decoder's embedding, layers and head, as one rank computes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "planner/models/decoder_builder.h"

namespace memplan::models {

std::string LayerName(int64_t layer);

// The shape of the hidden state between modules.
Dims HiddenShape(const DecoderBuilder& build);

// The rows of a table that `ids`[tokens, batch] name, as [tokens * batch,
// features], with zeros for those that other tensor-parallel ranks have.
Tensor OwnRows(DecoderBuilder& build, const Linear& table, const Tensor& ids);

// `ids` is [tokens, batch]. It also sets the builder's `layer_inputs`.
Tensor Embed(DecoderBuilder& build, const Tensor& ids);

Tensor DecoderLayer(DecoderBuilder& build, int64_t layer, Tensor hidden);

// The logits of all this rank's tokens and its part of the vocabulary, as
// [tokens, batch, vocabulary].
Tensor AllLogits(DecoderBuilder& build, const Tensor& hidden);

// The same with one token. `wanted`[batch] numbers it among the `limit` tokens
// of all context-parallel ranks, one rank's after another's.
Tensor LogitsOfToken(DecoderBuilder& build, const Tensor& hidden,
                     const Tensor& wanted, int64_t limit);

// `logits` is [..., this rank's vocabulary]. Gives -inf where that is padding.
Tensor WithoutPadding(DecoderBuilder& build, const Tensor& logits);

// The id of the first of the largest of logits[batch, this rank's vocabulary].
Tensor ArgmaxIds(DecoderBuilder& build, const Tensor& logits);

}  // namespace memplan::models
