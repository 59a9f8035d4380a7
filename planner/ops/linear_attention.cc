// Attention through a recurrent state.

#include "llvm/ADT/STLExtras.h"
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

void TileLinearAttention(const Node& node, Tiling& tiling) {
  using enum LinearAttentionOp::Operand;
  TileFirstTwoAxes<kK>(node, tiling);
  // A narrower state would be rounded after each tile.
  const DType state = node.tensor(kState).dtype;
  if (llvm::any_of(node.operands, [&](const Operand& x) {
        return x.present() && ElementBytes(AccumulatorType(x.tensor.dtype)) >
                                  ElementBytes(state);
      })) {
    return;
  }
  constexpr int64_t kEfficientTokens = 16;
  tiling.Add(
      {{kQ, 2}, {kK, 2}, {kV, 2}, {kDecays, 2}, {kStrengths, 2}, {kY, 2}},
      {.extent = node.tensor(kV).shape[2],
       .efficient_extent = kEfficientTokens,
       .carried = true});
}

}  // namespace

OpRules Rules(For<Op::kLinearAttention>) {
  return {.flops = LinearAttentionFlops,
          .tiling = TileLinearAttention,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always};
}

}  // namespace memplan::ops
