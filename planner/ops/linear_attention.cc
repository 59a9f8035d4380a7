// Attention through a recurrent state.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

// For each token, an element of the state is decayed, and joins two
// multiply-adds, or three under the delta rule.
double LinearAttentionFlops(const Node& node) {
  using enum LinearAttentionOp::Operand;
  return ElementsOf(node.tensor(kState)) *
         static_cast<double>(node.tensor(kV).shape[2]) *
         (5 + 2 * OneIfPresent(node, kStrengths));
}

}  // namespace

OpRules Rules(For<Op::kLinearAttention>) {
  return {.flops = LinearAttentionFlops,
          .tiling = TileFirstTwoAxes<LinearAttentionOp::kK>,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always};
}

}  // namespace memplan::ops
