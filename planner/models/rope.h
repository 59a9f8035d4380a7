// Rotary position embeddings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "planner/ir/tensor.h"

namespace memplan::models {

class DecoderBuilder;

// Of a sequence, so that sums of positions cannot overflow.
inline constexpr int64_t kMaxPositions = int64_t{1} << 30;

struct Rope {
  // Those of a head that it turns, which are the first, and the model's
  // max_position_embeddings.
  int64_t features = 0;
  int64_t max_positions = 0;
  // "default", "linear", "dynamic", "llama3", "yarn", "longrope" or
  // "proportional", which is linear but leaves the last `still_pairs` alone.
  std::string type = "default";
  double theta = 10000;
  double factor = 1;
  int64_t original_positions = 0;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  // Multiplies cosines and sines.
  double magnitude = 1;
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  int64_t still_pairs = 0;
  // Whether a pair is two neighbours, or one feature from each half.
  bool interleaved = false;

  // One for each pair of features, as transformers has them for a sequence of
  // `length` tokens.
  std::vector<float> InverseFrequencies(int64_t length) const;
  // The longest sequence whose frequencies are those of a single token.
  int64_t StaticUpTo() const;
  // The most tokens that the model is made for, with its scaling.
  int64_t LongestSequence() const;
  std::string Facts() const;
};

// The factors of one call, as [tokens, batch or 1, 1, 2, features / 2].
struct Rotation {
  Tensor cosines;
  // Negative in the first half.
  Tensor sines;
};

// Where the tokens of one call are.
struct Positions {
  // [tokens, batch or 1].
  Tensor of_tokens;
  // One for each of the spec's ropes.
  std::vector<Rotation> rotations;
};

// Rows are `lengths`[batch] long, or --seq.
Positions PositionsAt(DecoderBuilder& build, const Tensor& of_tokens,
                      const std::optional<Tensor>& lengths = std::nullopt);

// Applies one of the spec's ropes to x[tokens, batch, heads, features]. The
// result is new unless `y` is given.
Tensor Rotate(DecoderBuilder& build, const std::string& module, const Tensor& x,
              size_t rope = 0, std::optional<Tensor> y = std::nullopt);

}  // namespace memplan::models
