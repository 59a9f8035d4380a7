// Reductions, scans, top-k and softmax.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

double ReduceFlops(const Node& node) {
  const double elements = ElementsOf(node.tensor(ReduceOp::kX));
  if (node.attributes.reduction == Reduction::kVariance) return 4 * elements;
  return (node.attributes.reduction == Reduction::kNorm2 ? 2 : 1) * elements;
}

void TileReduce(const Node& node, Tiling& tiling) {
  const Dims& shape = node.tensor(ReduceOp::kX).shape;
  const size_t kept = shape.size() - node.attributes.axes;
  tiling.AddLeading(kept);
  if (node.attributes.reduction != Reduction::kSum) return;
  for (size_t i = kept; i < shape.size(); ++i) {
    tiling.Add({{ReduceOp::kX, i}}, {.extent = shape[i], .summed = true});
  }
}

// The others work along the last axis, and their operands share the rest.
template <int Flops>
double FlopsPerElement(const Node& node) {
  return Flops * ElementsOf(node.operands.front().tensor);
}

void TileRows(const Node& node, Tiling& tiling) {
  tiling.AddLeading(node.operands.front().tensor.rank() - 1);
}

}  // namespace

OpRules Rules(For<Op::kReduce>) {
  return {.flops = ReduceFlops,
          .tiling = TileReduce,
          .takes_layout = KeepsReducedAxes,
          .takes_rows_in_any_order = HasOneAxis,
          .follows_layout = true};
}

OpRules Rules(For<Op::kScan>) {
  return {.flops = FlopsPerElement<1>,
          .tiling = TileRows,
          .takes_layout = KeepsRows};
}

OpRules Rules(For<Op::kTopK>) {
  return {.flops = FlopsPerElement<1>,
          .tiling = TileRows,
          .takes_layout = KeepsRows};
}

OpRules Rules(For<Op::kSoftmax>) {
  return {.flops = FlopsPerElement<kSoftmaxFlops>,
          .tiling = TileRows,
          .takes_layout = KeepsRows,
          .takes_rows_in_any_order = Always};
}

OpRules Rules(For<Op::kIntegerSoftmax>) { return Rules(For<Op::kSoftmax>()); }

OpRules Rules(For<Op::kSoftmaxBackward>) {
  return {.flops = FlopsPerElement<kSoftmaxBackwardFlops>,
          .tiling = TileRows,
          .takes_layout = KeepsRows};
}

}  // namespace memplan::ops
