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
  // Of a head, and the model's max_position_embeddings.
  int64_t features = 0;
  int64_t max_positions = 0;
  // "default", "linear", "dynamic", "llama3", "yarn" or "longrope".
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

  // One for each pair of features, as transformers has them for a sequence of
  // `length` tokens.
  std::vector<float> InverseFrequencies(int64_t length) const;
  // The longest sequence whose frequencies are those of a single token.
  int64_t StaticUpTo() const;
  // The most tokens that the model is made for, with its scaling.
  int64_t LongestSequence() const;
};

// The factors of one call, as [tokens, batch or 1, 1, 2, features / 2].
struct Rotation {
  Tensor cosines;
  // Negative in the first half.
  Tensor sines;
};

// `positions` is [tokens, batch or 1]. Rows are `lengths`[batch] long, or
// --seq.
Rotation RotationAt(DecoderBuilder& build, const Tensor& positions,
                    const std::optional<Tensor>& lengths = std::nullopt);

// Applies the builder's rotation to x[tokens, batch, heads, features].
Tensor Rotate(DecoderBuilder& build, const std::string& module,
              const Tensor& x);

}  // namespace memplan::models
