// The cache of a recurrent mixer, whose size does not depend on a row's length:
// the last inputs of its convolution, and a matrix for each head.
//
// It holds only a row's latest state, so a call must go on from where the row
// stopped, or start again at position 0. That call forgets the old state by
// itself, and so nothing needs clearing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/build/builder.h"
#include "planner/build/pointwise.h"

namespace memplan::models {

class DecoderBuilder;

struct RecurrentState {
  // Of the matrices, in a model that computes in 16 bits. In any other they
  // have the model's type.
  DType dtype = DType::kF32;

  std::vector<Tensor> Tensors(DecoderBuilder& /*build*/,
                              int64_t /*layer*/) const {
    return {};
  }
};

// What the states need to know of a call of prefill or decode.
struct RowProgress {
  // [batch]: how many tokens each row has.
  Tensor lengths;
  // [tokens, batch, 1]: whether the row has the token, and whether that is a
  // request's first.
  Tensor present;
  Tensor first;
};

// Takes the call's inputs, and returns `positions`. For a model with recurrent
// states it first fails the run if a row neither goes on nor starts again, and
// sets the builder's `progress`.
Tensor FollowRows(DecoderBuilder& build, const Tensor& positions,
                  const Tensor& lengths);

// `x`[tokens, batch, ...], but `otherwise` for the tokens that a row lacks.
Pointwise IfPresent(const DecoderBuilder& build, const Pointwise& x,
                    double otherwise);

// `window` is [earlier + tokens, batch, channels], and has the call's tokens.
// Puts the row's earlier ones before them, and keeps the last for the next
// call.
void PrependHistory(DecoderBuilder& build, const std::string& module,
                    int64_t earlier, const Tensor& window);

// As LinearAttentionOp has them, but [tokens, batch, heads, ...]. The keys,
// values and strengths of a token that a row lacks must be zeros.
struct StateInputs {
  Builder::Qkv qkv;
  Pointwise log_decays;
  OptionalTensor strengths;
  double scale = 1;
};

// Takes the call's tokens through the layer's matrices. The result is like the
// values. Without caches, the matrices start empty and are not kept.
Tensor AdvanceState(DecoderBuilder& build, int64_t layer,
                    const std::string& module, const StateInputs& inputs);

}  // namespace memplan::models
