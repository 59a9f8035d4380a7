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

// Elements that tie for the largest or smallest share its gradient.
void ReduceGradient(Node& node, const Tensor& result, Gradients& grads) {
  const Tensor& x = node.tensor(ReduceOp::kX);
  const size_t kept = x.rank() - node.attributes.axes;
  const auto reduced = llvm::ArrayRef<int64_t>(x.shape).drop_front(kept);
  const auto spread = [&](const Tensor& y) {
    return Repeated(y, kept, reduced);
  };
  const Tensor g = spread(result);
  const Tensor y = spread(node.tensor(ReduceOp::kY));
  NodeWriter& out = grads.out();
  const auto give = [&](const Pointwise& derivative) {
    grads.Contribute(x, [&](const Tensor& dx) { derivative.Store(out, dx); });
  };
  switch (node.attributes.reduction) {
    case Reduction::kSum:
      return grads.PassOn(x, g);
    case Reduction::kMean:
      return give(g / Pointwise(ProductOf(reduced)));
    case Reduction::kNorm2:
      return give(Choose(y, g * x / y, 0));
    case Reduction::kMax:
    case Reduction::kMin: {
      const Tensor ties = out.Apply(Function::kEq, {x, y}, DType::kBool);
      const Tensor count = out.Temporary(DType::kI64, result.shape);
      out.Reduce(Reduction::kSum, ties, AxesFrom(kept, x.rank()), count);
      return give(Choose(ties, g / spread(count), 0));
    }
    default:
      throw Unsupported();
  }
}

void ScanGradient(Node& node, const Tensor& g, Gradients& grads) {
  Require(node.attributes.reduction == Reduction::kSum);
  const size_t last = g.rank() - 1;
  grads.Contribute(node.tensor(ScanOp::kX), [&](const Tensor& dx) {
    grads.out().Scan(Reduction::kSum, Reverse(g, last), last,
                     Reverse(dx, last));
  });
}

void TopKGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.ScatterInto(ElementsAt(node.tensor(TopKOp::kX), g.rank() - 1,
                               node.tensor(TopKOp::kIndices)),
                    g);
}

void SoftmaxGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.Contribute(node.tensor(SoftmaxOp::kX), [&](const Tensor& dx) {
    grads.out().SoftmaxBackward(g, node.tensor(SoftmaxOp::kY), g.rank() - 1, dx,
                                {.log = node.attributes.log});
  });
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
          .follows_layout = true,
          .gradient = ReduceGradient};
}

OpRules Rules(For<Op::kScan>) {
  return {.flops = FlopsPerElement<1>,
          .tiling = TileRows,
          .takes_layout = KeepsRows,
          .gradient = ScanGradient};
}

OpRules Rules(For<Op::kTopK>) {
  return {.flops = FlopsPerElement<1>,
          .tiling = TileRows,
          .takes_layout = KeepsRows,
          .gradient = TopKGradient};
}

OpRules Rules(For<Op::kSoftmax>) {
  return {.flops = FlopsPerElement<kSoftmaxFlops>,
          .tiling = TileRows,
          .takes_layout = KeepsRows,
          .takes_rows_in_any_order = Always,
          .gradient = SoftmaxGradient};
}

OpRules Rules(For<Op::kIntegerSoftmax>) { return Rules(For<Op::kSoftmax>()); }

OpRules Rules(For<Op::kSoftmaxBackward>) {
  return {.flops = FlopsPerElement<kSoftmaxBackwardFlops>,
          .tiling = TileRows,
          .takes_layout = KeepsRows};
}

}  // namespace memplan::ops
