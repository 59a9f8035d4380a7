// What the recurrent mixers share. Each projects queries, keys and values,
// passes them through a short causal convolution of each channel, takes them
// through its RecurrentState, and norms and gates the result.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/models/attention.h"
#include "planner/models/mlp.h"

namespace memplan::models {

// Every two take a step.
inline constexpr int64_t kMaxTaps = 64;

struct RecurrentMixer {
  int64_t heads = 0;
  // The heads of a group share their queries and keys.
  int64_t groups = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  // Of the convolution.
  int64_t taps = 0;
  Activation activation;
  bool conv_biased = false;
  // Of the projections.
  bool biased = false;

  int64_t Width() const { return 2 * groups * key_size + heads * value_size; }
  std::optional<HeadCounts> Heads() const { return {{heads, groups}}; }
  std::string SharedFacts() const;
};

// The projections of a mixer's input. The last two give a number for each head.
enum class Projection : uint8_t { kQ, kK, kV, kGate, kStep, kStrength };

// The parameters and steps that are alike in one layer of any of them.
class RecurrentLayer {
 public:
  // It has the projections up to `last`. Borrows the mixer.
  RecurrentLayer(const RecurrentMixer& mixer, int64_t layer, int64_t hidden,
                 Projection last);

  const std::string& module() const { return module_; }
  std::vector<Parameter> Parameters() const;
  Parameter OfEachHead(const char* name) const {
    return {module_ + "." + name, {mixer_.heads}, Partition::kRows};
  }

  // Comes before the methods below, which give this rank's heads.
  void Begin(DecoderBuilder& build, const Tensor& x);

  // [tokens, batch, heads, features], and zeros for a token that a row lacks.
  struct Convolved {
    // The groups' queries, and then their keys.
    Tensor queries_and_keys;
    Tensor values;
  };
  Convolved Convolve() const;
  // [tokens, batch, heads], or for the gate like the values.
  Tensor Of(Projection projection) const;
  // How far each token moves each head: softplus(its projection + dt_bias).
  Pointwise StepSizes() const;
  // -exp(A_log): the logarithm of each head's decay over a step of 1.
  Pointwise DecayRates() const;
  // Projects `y`, which is like the values, back to the hidden state.
  Tensor End(const Tensor& y, const std::optional<Tensor>& residual) const;

 private:
  // Of the convolution of the queries, keys and values.
  std::vector<Parameter> Filters() const;
  std::vector<Parameter> FilterBiases() const;
  // [tokens, batch, features], of `count` neighbouring projections if they come
  // from one product, and else of one.
  Tensor Projected(size_t first, size_t count = 1) const;

  const RecurrentMixer& mixer_;
  std::string module_;
  std::vector<Linear> inward_;
  Linear outward_;
  DecoderBuilder* build_ = nullptr;
  Tensor x_;
  std::optional<ColumnParallel> linear_;
  std::optional<Tensor> all_;
};

// The halves of Convolved::queries_and_keys, with the values.
Builder::Qkv SplitQueriesAndKeys(const Tensor& both, const Tensor& values);

}  // namespace memplan::models
