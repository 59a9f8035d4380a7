// Products whose rows each choose a matrix.

#include <algorithm>

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

// As if every row chose a matrix.
double RoutedFlops(const Node& node) {
  using enum RoutedMatmulOp::Operand;
  const auto depth = static_cast<double>(node.tensor(kX).shape[2]);
  return (2 * depth + OneIfPresent(node, kBias)) * ElementsOf(node.tensor(kY));
}

double RoutedBackwardFlops(const Node& node) {
  using enum RoutedMatmulBackwardOp::Operand;
  const auto depth = static_cast<double>(node.tensor(kX).shape[2]);
  return 2 * depth * ElementsOf(node.tensor(kG));
}

void TileRouted(const Node& node, Tiling& tiling) {
  using enum RoutedMatmulOp::Operand;
  const Dims& y = node.tensor(kY).shape;
  // The matrices share a tile's rows.
  const int64_t matrices_for_slot = DivideUp(node.tensor(kW).shape[0], y[1]);
  tiling.Add(
      {{kX, 0}, {kChoices, 0}, {kY, 0}},
      {.extent = y[0],
       .efficient_extent = kEfficientRows * std::min(matrices_for_slot, y[0])});
  tiling.Add({{kW, 2}, {kBias, 1}, {kY, 2}},
             {.extent = y[2], .efficient_extent = kEfficientRows});
}

void TileRoutedBackward(const Node& node, Tiling& tiling) {
  using enum RoutedMatmulBackwardOp::Operand;
  const Dims& dw = node.tensor(kDw).shape;
  tiling.Add({{kX, 2}, {kDw, 1}},
             {.extent = dw[1], .efficient_extent = kEfficientRows});
  tiling.Add({{kG, 2}, {kDw, 2}},
             {.extent = dw[2], .efficient_extent = kEfficientRows});
}

// The matrices' comes first, so that the input's saved value can die.
void RoutedGradient(Node& node, const Tensor& result, Gradients& grads) {
  using enum RoutedMatmulOp::Operand;
  NodeWriter& out = grads.out();
  const Tensor& x = node.tensor(kX);
  const Tensor& w = node.tensor(kW);
  const Tensor& choices = node.tensor(kChoices);
  if (node.operands[kBias].present()) {
    // A bias is a matrix of one row, which multiplies a one.
    grads.Contribute(node.tensor(kBias), [&](const Tensor& sums) {
      const Tensor ones = BroadcastTo(out.ToTensor(1, result.dtype),
                                      WithAxis(choices.shape, 2, 1));
      out.RoutedMatmulBackward(result, ones, choices, Unsqueeze(sums, 1));
    });
  }
  const Tensor g = out.Cast(result, x.dtype);
  grads.Contribute(w, [&](const Tensor& dw) {
    out.RoutedMatmulBackward(g, x, choices, dw);
  });
  grads.Contribute(x, [&](const Tensor& dx) {
    out.RoutedMatmul(g, Transpose(w, 1, 2), choices, dx);
  });
}

}  // namespace

OpRules Rules(For<Op::kRoutedMatmul>) {
  return {.flops = RoutedFlops,
          .tiling = TileRouted,
          .takes_layout = KeepsRows,
          .gradient = RoutedGradient};
}

OpRules Rules(For<Op::kRoutedMatmulBackward>) {
  return {.flops = RoutedBackwardFlops,
          .tiling = TileRoutedBackward,
          .takes_layout = KeepsRows};
}

}  // namespace memplan::ops
