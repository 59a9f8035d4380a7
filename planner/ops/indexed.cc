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

// A variable's gradient is shared with nothing, so this adds into it.
void GatherGradient(Node& node, const Tensor& g, Gradients& grads) {
  const Tensor& table = node.tensor(GatherOp::kTable);
  Require(grads.IsVariable(table));
  const Tensor whole = Compact(table);
  const std::optional<Tensor> earlier = grads.Of(whole);
  const Tensor gradient = earlier ? *earlier : grads.Mirror(whole);
  grads.Set(table.storage, gradient.storage);
  // In 16 bits, a frequent index's sum would stop growing after a few hundred
  // terms.
  const DType wide = AccumulatorType(table.dtype);
  const Tensor sums =
      wide == table.dtype ? gradient : grads.Mirror(whole, wide);
  if (!earlier) {
    grads.out().Fill(sums, 0);
  } else if (sums != gradient) {
    grads.out().Copy(gradient, sums);
  }
  Places places{table};
  places.table.storage = sums.storage;
  places.table.dtype = wide;
  for (size_t i = GatherOp::kIndices; i + 1 < node.operands.size(); ++i)
    places.indices.push_back(node.tensor(i));
  grads.out().Scatter(
      grads.out().Cast(g, wide), places,
      {.wrap_negative = node.attributes.wrap_negative, .accumulate = true});
  if (sums != gradient) grads.out().Copy(sums, gradient);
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
  return {.flops = ScatterFlops, .tiling = TileIndices<ScatterOp>};
}

OpRules Rules(For<Op::kCacheWrite>) { return {.tiling = TileCacheWrite}; }

}  // namespace memplan::ops
