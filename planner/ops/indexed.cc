// Gathers, scatters and writes to a cache.

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

template <typename Names>
void TileIndices(const Node& node, Tiling& tiling) {
  tiling.AddLeading(node.tensor(Names::kIndices).rank());
}

// A reader states a condition as a gather that is out of range unless it holds,
// with the message in `arguments`.
bool GatherAsserts(const Node& node) {
  return !node.attributes.arguments.empty();
}

// Of a gather or a scatter.
Places PlacesOf(const Node& node, const Tensor& table) {
  Places places{table};
  for (size_t i = GatherOp::kIndices; i + 1 < node.operands.size(); ++i)
    places.indices.push_back(node.tensor(i));
  return places;
}

void GatherGradient(Node& node, const Tensor& g, Gradients& grads) {
  grads.ScatterInto(PlacesOf(node, node.tensor(GatherOp::kTable)), g,
                    node.attributes.wrap_negative);
}

// As in PyTorch, a value that loses its place to another counts too.
void ScatterGradient(Node& node, const Tensor& g, Gradients& grads) {
  const IndexOptions options{.wrap_negative = node.attributes.wrap_negative};
  grads.Contribute(node.tensor(ScatterOp::kValues), [&](const Tensor& each) {
    grads.out().Gather(PlacesOf(node, g), each, options);
  });
  const Tensor& table = node.operands.back().tensor;
  if (node.attributes.accumulate || !grads.Wants(table)) return;
  const Tensor zero = grads.out().ToTensor(0, g.dtype);
  grads.out().Scatter(zero, PlacesOf(node, grads.Detach(table)), options);
}

double ScatterFlops(const Node& node) {
  return node.attributes.accumulate
             ? ElementsOf(node.tensor(ScatterOp::kValues))
             : 0;
}

void TileCacheWrite(const Node& node, Tiling& tiling) {
  tiling.AddShared(0, {.extent = node.tensor(CacheWriteOp::kK).shape[0],
                       .splittable = true});
}

}  // namespace

OpRules Rules(For<Op::kGather>) {
  return {.tiling = TileIndices<GatherOp>,
          .sparse_operand = GatherOp::kTable,
          .takes_layout = KeepsInnerAxis,
          .follows_layout = true,
          .gradient = GatherGradient,
          .is_assertion = GatherAsserts};
}

OpRules Rules(For<Op::kScatter>) {
  return {.flops = ScatterFlops,
          .tiling = TileIndices<ScatterOp>,
          .gradient = ScatterGradient};
}

OpRules Rules(For<Op::kCacheWrite>) { return {.tiling = TileCacheWrite}; }

}  // namespace memplan::ops
