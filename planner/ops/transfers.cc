// Collectives and exchanges. See differentiate.h for gradients among ranks.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

void AllReduceGradient(Node& node, const Tensor& g, Gradients& grads) {
  Require(node.attributes.reduction == Reduction::kSum);
  grads.PassOn(node.tensor(CollectiveOp::kX),
               grads.out().AllReduce(g, node.attributes.communicator));
}

void AllGatherGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.PassOn(node.tensor(CollectiveOp::kX),
               grads.out().ReduceScatter(g, node.attributes.communicator));
}

void ReduceScatterGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.PassOn(node.tensor(CollectiveOp::kX),
               grads.out().AllGather(g, node.attributes.communicator));
}

void AllToAllGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.PassOn(node.tensor(CollectiveOp::kX),
               grads.out().AllToAll(g, node.attributes.communicator));
}

}  // namespace

OpRules Rules(For<Op::kAllReduce>) { return {.gradient = AllReduceGradient}; }
OpRules Rules(For<Op::kAllGather>) { return {.gradient = AllGatherGradient}; }
OpRules Rules(For<Op::kReduceScatter>) {
  return {.gradient = ReduceScatterGradient};
}
OpRules Rules(For<Op::kAllToAll>) { return {.gradient = AllToAllGradient}; }
OpRules Rules(For<Op::kExchange>) { return {}; }

}  // namespace memplan::ops
