// Reading the steps that make an attention's probabilities.
#pragma once

#include <optional>
#include <vector>

#include "planner/transform/fuse/flow.h"
#include "planner/transform/fuse/masks.h"

namespace memplan::fuse {

// A kMul or kDiv by a tensor whose value is not known.
struct Factor {
  Function function = Function::kMul;
  Value by;
};

// softmax(masks(alpha * factors * q @ k^T)), over matrices of some number of
// queries and keys.
struct Scores {
  // In the order [matrix, query or key, depth].
  Value q;
  Value k;
  int64_t depth = 0;
  double alpha = 1;
  // One element for each query.
  std::vector<Factor> factors;
  // In the order in which they apply.
  std::vector<Mask> masks;
  fb::RowGuard guard = fb::RowGuard::kNone;
  // The steps from the product to the probabilities, and those of constants.
  NodeList steps;
  NodeList bypassed;
};

// Does not ask whether the steps have other readers.
std::optional<Scores> MatchScores(const Flow& flow, const Value& probabilities,
                                  int64_t queries, int64_t keys);

// A formula as x * number, or else as x times or over a tensor.
struct Scaling {
  Value x;
  double number = 1;
  std::optional<Factor> factor;
};

// With x at argument `slot`. The number is positive and finite.
std::optional<Scaling> AsScaling(const Flow& flow, const Formula& formula,
                                 size_t slot, NodeList& bypassed);

}  // namespace memplan::fuse
