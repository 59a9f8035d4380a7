// Copies, fills, elementwise functions and chains of them.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

double FunctionFlops(Function function) {
  return function == Function::kMulAdd ? 2 : 1;
}

double ResultElements(const Node& node) {
  return ElementsOf(node.operands.back().tensor);
}

double ElementwiseFlops(const Node& node) {
  return FunctionFlops(node.attributes.function) * ResultElements(node);
}

double ChainFlops(const Node& node) {
  return LinkFlops(node) * ResultElements(node);
}

void TileEveryAxis(const Node& node, Tiling& tiling) {
  tiling.AddLeading(node.operands.back().tensor.rank());
}

// A counting fill would start again in each tile.
void TileFill(const Node& node, Tiling& tiling) {
  if (node.attributes.literals.size() == 1) TileEveryAxis(node, tiling);
}

void CopyGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.PassOn(node.tensor(CopyOp::kX), g);
}

}  // namespace

double LinkFlops(const Node& node) {
  double flops = 0;
  for (const fb::Link& link : node.attributes.links) {
    if (!link.cast()) flops += FunctionFlops(link.function());
  }
  return flops;
}

Features FunctionFeatures(const Node& node) {
  Features features = FeatureOf(node.attributes.function);
  for (const fb::Link& link : node.attributes.links) {
    if (!link.cast()) features |= FeatureOf(link.function());
  }
  return features;
}

OpRules Rules(For<Op::kCopy>) {
  return {.tiling = TileEveryAxis,
          .takes_layout = TakesAnyLayout,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .gradient = CopyGradient};
}

OpRules Rules(For<Op::kFill>) {
  return {.tiling = TileFill,
          .takes_layout = TakesAnyLayout,
          .follows_layout = true};
}

OpRules Rules(For<Op::kElementwise>) {
  return {.flops = ElementwiseFlops,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .gradient = FormulaGradient,
          .features = FunctionFeatures};
}

OpRules Rules(For<Op::kChain>) {
  return {.flops = ChainFlops,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true,
          .gradient = FormulaGradient,
          .features = FunctionFeatures};
}

OpRules Rules(For<Op::kRescale>) {
  return {.flops = ResultElements,
          .tiling = TileEveryAxis,
          .takes_layout = KeepsInnerAxis,
          .takes_rows_in_any_order = Always,
          .follows_layout = true,
          .pointwise = true};
}

OpRules Rules(For<Op::kLookup>) { return Rules(For<Op::kRescale>()); }

}  // namespace memplan::ops
