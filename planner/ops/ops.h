// What the planner knows of each primitive. Passes ask here, and the answers
// stand in one file for each family of primitives.
#pragma once

#include <cstddef>
#include <optional>

#include "planner/ir/graph.h"
#include "planner/ops/window.h"

namespace memplan {

class Gradients;
class Tiling;

// What a sum starts from: x, in the result's shape, times `scale`.
struct ScaledBias {
  Tensor x;
  double scale = 1;
};

// Every rule may be left out, and its default is safe.
struct OpRules {
  // See CountFlops. By default it does no arithmetic.
  double (*flops)(const Node&) = nullptr;

  // Adds the axes along which it can run a tile at a time.
  void (*tiling)(const Node&, Tiling&) = nullptr;
  // If its windows slide down an image, which rows they take.
  std::optional<WindowRows> (*window_rows)(const Node&) = nullptr;
  // For an axis that is summed. The first removes the node's bias, and gives it
  // if it counts. The second makes the node add to its result instead.
  std::optional<ScaledBias> (*take_bias)(Node&) = nullptr;
  void (*accumulate)(Node&) = nullptr;
  // An operand of which a tile reads only a few elements, however large it is.
  std::optional<size_t> sparse_operand;

  // See TakesLayout. By default it takes only the strides that it has.
  bool (*takes_layout)(const Node&, size_t operand,
                       const Tensor& view) = nullptr;
  // Whether the kernel is as fast with its operands' rows in any order.
  bool (*takes_rows_in_any_order)(const Node&) = nullptr;
  // Whether it is fast with any axis innermost, if its operands agree on which.
  bool follows_layout = false;
  // Each element of the result depends only on the same one of each input.
  bool pointwise = false;

  // Gives the inputs their gradients from `g`, that of the first result. It may
  // add results to the node for the backward pass to read.
  void (*gradient)(Node&, const Tensor& g, Gradients&) = nullptr;

  // Whether the node must run, even unread, because it may fail the call.
  bool (*is_assertion)(const Node&) = nullptr;
  // What this node needs of a runtime beyond FeatureOf(op).
  Features (*features)(const Node&) = nullptr;
};

const OpRules& RulesOf(Op op);

// Of one run of the node. A multiply-add counts 2 and any other function 1;
// copies, fills, gathers and opaque nodes count 0. A fused primitive counts as
// the steps that it stands for, so a causal attention counts its masked half.
double CountFlops(const Node& node);

// Whether the node may have `view` in place of that operand, whose shape it
// has, and lose neither speed nor a bit of its result.
bool TakesLayout(const Node& node, size_t operand, const Tensor& view);

// All that a runtime must know to run the node.
Features FeaturesOf(const Node& node);

}  // namespace memplan
