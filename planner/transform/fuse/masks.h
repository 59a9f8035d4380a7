// What is done to an attention's scores, as the one mask that kAttention takes.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "planner/transform/fuse/flow.h"

namespace memplan::fuse {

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

// These add the nodes that they look through to `bypassed`.

// scores + weight * x. An x of zeros and -inf gives way to its condition.
Mask AddedMask(const Flow& flow, const Value& x, double weight, DType dtype,
               NodeList& bypassed);
// A kWhere with the scores at argument `slot`.
std::optional<Mask> ReplacingMask(const Flow& flow, const Formula& where,
                                  size_t slot, NodeList& bypassed);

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

}  // namespace memplan::fuse
