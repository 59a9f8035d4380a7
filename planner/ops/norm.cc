// Layer norm, RMS norm and batch norm.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

double NormFlops(const Node& node) {
  using enum NormOp::Operand;
  return ((node.attributes.centered ? 5 : 3) + OneIfPresent(node, kWeight) +
          OneIfPresent(node, kBias)) *
         ElementsOf(node.tensor(kX));
}

double NormBackwardFlops(const Node& node) {
  using enum NormBackwardOp::Operand;
  return ((node.attributes.centered ? 9 : 6) + OneIfPresent(node, kWeight)) *
         ElementsOf(node.tensor(kX));
}

void TileNorm(const Node& node, Tiling& tiling) {
  tiling.AddLeading(node.operands.front().tensor.rank() - node.attributes.axes);
}

void NormGradient(Node& node, const Tensor& g, Gradients& grads) {
  using enum NormOp::Operand;
  const Tensor& x = node.tensor(kX);
  NormOptions options{.axes = node.attributes.axes,
                      .centered = node.attributes.centered,
                      .epsilon = node.attributes.epsilon};
  const auto save = [&](size_t operand, const char* suffix) {
    return grads.SaveRows(node, operand, x, AccumulatorType(x.dtype), suffix,
                          options.axes);
  };
  const auto by_rows = [&](Tensor statistic) {
    while (statistic.rank() < x.rank())
      statistic = Unsqueeze(statistic, statistic.rank());
    return statistic;
  };
  if (options.centered) options.mean = save(kMean, ".mean");
  options.rstd = save(kRstd, ".rstd");
  if (node.operands[kBias].present()) grads.PassOn(node.tensor(kBias), g);
  if (node.operands[kWeight].present()) {
    options.weight = node.tensor(kWeight);
    grads.Contribute(*options.weight, [&](const Tensor& each) {
      const Pointwise centred = options.mean ? x - by_rows(*options.mean) : x;
      (g * centred * by_rows(*options.rstd)).Store(grads.out(), each);
    });
  }
  grads.Contribute(x, [&](const Tensor& dx) {
    grads.out().NormBackward(g, x, dx, options);
  });
}

double BatchNormFlops(const Node& node) {
  using enum BatchNormOp::Operand;
  return ((node.attributes.training ? 5 : 2) + OneIfPresent(node, kWeight) +
          OneIfPresent(node, kBias)) *
         ElementsOf(node.tensor(kX));
}

void TileBatchNorm(const Node& node, Tiling& tiling) {
  using enum BatchNormOp::Operand;
  const Dims& shape = node.tensor(kX).shape;
  tiling.Add({{kX, 1},
              {kWeight, 0},
              {kBias, 0},
              {kMean, 0},
              {kVariance, 0},
              {kY, 1},
              {kUsedMean, 0},
              {kUsedRstd, 0}},
             {.extent = shape[1]});
  // The batch's own statistics need all of a channel.
  if (node.attributes.training) return;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i != 1) tiling.Add({{kX, i}, {kY, i}}, {.extent = shape[i]});
  }
}

bool BatchNormTakes(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  if (!KeepsRows(node, operand, view)) return false;
  return node.attributes.training || old.rank() < 2
             ? HaveEqualStrides(old, view)
             : MergeAlike(old, view, old.rank() - 2);
}

}  // namespace

OpRules Rules(For<Op::kNorm>) {
  return {.flops = NormFlops,
          .tiling = TileNorm,
          .takes_layout = KeepsReducedAxes,
          .takes_rows_in_any_order = HasOneAxis,
          .gradient = NormGradient};
}

OpRules Rules(For<Op::kNormBackward>) {
  return {.flops = NormBackwardFlops,
          .tiling = TileNorm,
          .takes_layout = KeepsReducedAxes};
}

OpRules Rules(For<Op::kBatchNorm>) {
  return {.flops = BatchNormFlops,
          .tiling = TileBatchNorm,
          .takes_layout = BatchNormTakes,
          .follows_layout = true};
}

}  // namespace memplan::ops
