// Reading the steps that make an attention's probabilities.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "planner/transform/fuse/flow.h"

namespace memplan::fuse {

// One thing that is done to the scores. kAttention takes all as one operand.
struct Mask {
  enum class Kind : uint8_t {
    // scores + number * x
    kAdds,
    // x ? scores : number
    kKeeps,
    // x ? number : scores
    kHides,
  };

  Kind kind = Kind::kAdds;
  Value x;
  double number = 1;
  // Of the scores.
  DType dtype = DType::kF32;
};

// scores + weight * x. An x of zeros and -inf gives way to its condition.
// Adds the nodes that it looks through to `bypassed`.
Mask AddedMask(const Flow& flow, const Value& x, double weight, DType dtype,
               NodeList& bypassed);

// Small steps that prepare operands for a fused one.
class Preparation {
 public:
  using Argument = std::variant<Tensor, double>;

  // Borrows both.
  Preparation(Graph& graph, std::vector<Node>& nodes)
      : graph_(graph), nodes_(nodes) {}

  // The tensors have one shape. The result repeats along the axes that all of
  // them do, so that it takes no room there.
  Tensor Map(Function function, const std::vector<Argument>& arguments,
             DType dtype);
  // With adjacent elements along the last axis.
  Tensor Packed(const Tensor& x);

  int64_t largest_bytes() const { return largest_bytes_; }

 private:
  Tensor Finish(Node node, DType dtype);

  Graph& graph_;
  std::vector<Node>& nodes_;
  int64_t largest_bytes_ = 0;
};

// Absent without masks; nothing if they cannot be expressed. Each must be a
// tensor that can take the shape.
std::optional<Operand> CombineMasks(std::vector<Mask> masks, const Dims& shape,
                                    Preparation& steps);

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
