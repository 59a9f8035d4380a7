#include "planner/analysis/flops.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace memplan {
namespace {

// For each element: the maximum, a difference, exp, the sum and a quotient.
constexpr double kSoftmaxFlops = 5;
// Two products, a sum and a difference.
constexpr double kSoftmaxBackwardFlops = 4;

double ProductOf(llvm::ArrayRef<int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), 1.0,
                         std::multiplies<>());
}

const Dims& ShapeAt(const Node& node, size_t operand) {
  return node.operands[operand].tensor.shape;
}

double ElementsAt(const Node& node, size_t operand) {
  return ProductOf(ShapeAt(node, operand));
}

double OneIfPresent(const Node& node, size_t operand) {
  return node.operands[operand].present() ? 1 : 0;
}

double FunctionFlops(Function function) {
  return function == Function::kMulAdd ? 2 : 1;
}

double ChainFlops(const Attributes& attributes) {
  double flops = 0;
  for (const fb::Link& link : attributes.links) {
    if (!link.cast()) flops += FunctionFlops(link.function());
  }
  return flops;
}

double ReductionFlops(Reduction reduction) {
  if (reduction == Reduction::kVariance) return 4;
  return reduction == Reduction::kNorm2 ? 2 : 1;
}

// Each element on the side that the window does not slide over meets one slice
// of the weight.
double ConvFlops(const Node& node) {
  const double taps =
      ProductOf(llvm::ArrayRef<int64_t>(ShapeAt(node, 1)).drop_front());
  return 2 * taps * ElementsAt(node, node.attributes.transposed ? 0 : 3) +
         OneIfPresent(node, 2) * ElementsAt(node, 3);
}

double PoolFlops(const Node& node, size_t whole, size_t pooled) {
  if (node.attributes.pooling == Pooling::kAdaptiveAverage) {
    return ElementsAt(node, whole) + ElementsAt(node, pooled);
  }
  return ProductOf(node.attributes.window) * ElementsAt(node, pooled);
}

// `q` is the place of the queries, which k, v and the mask follow.
double AttentionFlops(const Node& node, size_t q) {
  const Dims& queries = ShapeAt(node, q);
  const Dims& values = ShapeAt(node, q + 2);
  const double scores =
      ProductOf({queries[0], queries[1], queries[2], values[2]});
  const double by_keys = 2 * static_cast<double>(queries[3]);
  const double by_values = 2 * static_cast<double>(values[3]);
  const double forward =
      by_keys + OneIfPresent(node, q + 3) + kSoftmaxFlops + by_values;
  if (node.op == Op::kAttention) return scores * forward;
  // It finds the probabilities again, and then four products.
  return scores * (forward + kSoftmaxBackwardFlops + 2 * by_keys + by_values);
}

}  // namespace

double CountFlops(const Node& node) {
  const Attributes& attributes = node.attributes;
  const size_t last = node.operands.size() - 1;
  switch (node.op) {
    case Op::kOpaque:
    case Op::kLoop:
    case Op::kIf:
    case Op::kElse:
    case Op::kEnd:
    case Op::kRecord:
    case Op::kWait:
    case Op::kCopy:
    case Op::kFill:
    case Op::kGather:
    case Op::kCacheWrite:
    case Op::kAllReduce:
    case Op::kAllGather:
    case Op::kReduceScatter:
    case Op::kExchange:
      break;
    case Op::kElementwise:
      return FunctionFlops(attributes.function) * ElementsAt(node, last);
    case Op::kChain:
      return ChainFlops(attributes) * ElementsAt(node, last);
    case Op::kReduce:
      return ReductionFlops(attributes.reduction) * ElementsAt(node, 0);
    case Op::kScan:
      return ElementsAt(node, 0);
    case Op::kSoftmax:
      return kSoftmaxFlops * ElementsAt(node, 0);
    case Op::kNorm:
      return ((attributes.centered ? 5 : 3) + OneIfPresent(node, 1) +
              OneIfPresent(node, 2)) *
             ElementsAt(node, 0);
    case Op::kBatchNorm:
      return ((attributes.training ? 5 : 2) + OneIfPresent(node, 1) +
              OneIfPresent(node, 2)) *
             ElementsAt(node, 0);
    case Op::kMatmul:
      return (2 * static_cast<double>(ShapeAt(node, 0).back()) +
              OneIfPresent(node, 2)) *
             ElementsAt(node, last);
    case Op::kConv:
      return ConvFlops(node);
    case Op::kPool:
      return PoolFlops(node, 0, 1);
    case Op::kPoolBackward:
      return PoolFlops(node, 1, 0);
    case Op::kAttention:
      return AttentionFlops(node, 0);
    case Op::kAttentionBackward:
      return AttentionFlops(node, 1);
    case Op::kScatter:
      return attributes.accumulate ? ElementsAt(node, 0) : 0;
    case Op::kSoftmaxBackward:
      return kSoftmaxBackwardFlops * ElementsAt(node, 0);
    case Op::kNormBackward:
      return ((attributes.centered ? 9 : 6) + OneIfPresent(node, 2)) *
             ElementsAt(node, 0);
  }
  return 0;
}

double CountFlops(const Graph& graph) {
  struct Region {
    double runs = 1;
    double first_arm = 0;
    double flops = 0;
  };
  std::vector<Region> open(1);
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      const Region inner = open.back();
      if (node.op == Op::kLoop) {
        open.push_back({.runs = static_cast<double>(
                            graph.variables[node.attributes.variable].count)});
      } else if (node.op == Op::kIf) {
        open.emplace_back();
      } else if (node.op == Op::kElse) {
        open.back() = {.first_arm = inner.flops};
      } else if (node.op == Op::kEnd) {
        open.pop_back();
        open.back().flops +=
            inner.runs * std::max(inner.first_arm, inner.flops);
      } else {
        open.back().flops += CountFlops(node);
      }
    }
  }
  return open.back().flops;
}

}  // namespace memplan
