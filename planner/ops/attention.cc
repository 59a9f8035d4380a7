// Attention and its backward form.

#include <type_traits>

#include "planner/ops/family.h"

namespace memplan::ops {
namespace {

template <typename Names>
double AttentionFlops(const Node& node) {
  const Dims& q = node.tensor(Names::kQ).shape;
  const Dims& v = node.tensor(Names::kV).shape;
  const double scores = ProductOf({q[0], q[1], q[2], v[2]});
  const double by_keys = 2 * static_cast<double>(q[3]);
  const double by_values = 2 * static_cast<double>(v[3]);
  const double forward = by_keys + (node.attributes.soft_cap != 0 ? 2 : 0) +
                         OneIfPresent(node, Names::kMask) + kSoftmaxFlops +
                         by_values;
  if (std::is_same_v<Names, AttentionOp>) return scores * forward;
  // It finds the probabilities again, and then four products.
  return scores * (forward + kSoftmaxBackwardFlops + 2 * by_keys + by_values);
}

void TileAttention(const Node& node, Tiling& tiling) {
  using enum AttentionOp::Operand;
  TileFirstTwoAxes<kK>(node, tiling);
  // A causal step counts its queries from 0.
  if (node.attributes.causal) return;
  tiling.Add(
      {{kQ, 2}, {kMask, 2}, {kY, 2}, {kLogSumExp, 2}},
      {.extent = node.tensor(kQ).shape[2], .efficient_extent = kEfficientRows});
}

bool AttentionTakes(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  return KeepsRows(node, operand, view) &&
         (old.rank() < 4 || IsBlasMatrix(view) || !IsBlasMatrix(old));
}

Features CapFeatures(const Node& node) {
  return node.attributes.soft_cap != 0 ? Features::kSoftCaps : Features::NONE;
}

Features AttentionFeatures(const Node& node) {
  const bool guards =
      node.attributes.safe || node.attributes.guard != fb::RowGuard::kHidden;
  return CapFeatures(node) |
         (guards ? Features::kAttentionGuards : Features::NONE);
}

// A sink is a key without a value. The result and the log-sum-exp both count
// it, so the other keys' gradients need not know of it.
void SinkGradient(const Node& node, const Tensor& g, Gradients& grads) {
  using enum AttentionOp::Operand;
  const Tensor& y = node.tensor(kY);
  const Tensor sinks = BroadcastTo(Compact(node.tensor(kMask)), y.shape);
  const Pointwise weight(Function::kExp,
                         {sinks - Unsqueeze(node.tensor(kLogSumExp), 3)});
  grads.Contribute(sinks, [&](const Tensor& each) {
    (0 - weight * g * y).Store(grads.out(), each);
  });
}

void AttentionGradient(Node& node, const Tensor& g, Gradients& grads) {
  using enum AttentionOp::Operand;
  const Attributes& attributes = node.attributes;
  AttentionOptions options{.scale = attributes.alpha,
                           .causal = attributes.causal,
                           .ring_chunks = !attributes.strides.empty(),
                           .soft_cap = attributes.soft_cap};
  if (!attributes.window.empty()) options.ring_window = attributes.window[0];
  const Tensor& y = node.tensor(kY);
  options.log_sum_exp =
      grads.SaveRows(node, kLogSumExp, y, DType::kF32, ".log_sum_exp");
  if (node.operands[kMask].present() && options.ring_window) {
    SinkGradient(node, g, grads);
  } else if (node.operands[kMask].present()) {
    options.mask = node.tensor(kMask);
    Require(!grads.Wants(*options.mask));
  }
  const Builder::Qkv x = {node.tensor(kQ), node.tensor(kK), node.tensor(kV)};
  const Builder::Qkv dx = {grads.Mirror(x.q), grads.Mirror(x.k),
                           grads.Mirror(x.v)};
  grads.out().AttentionBackward(g, x, y, dx, options);
  grads.Accumulate(x.q, dx.q);
  grads.Accumulate(x.k, dx.k);
  grads.Accumulate(x.v, dx.v);
}

}  // namespace

OpRules Rules(For<Op::kAttention>) {
  return {.flops = AttentionFlops<AttentionOp>,
          .tiling = TileAttention,
          .takes_layout = AttentionTakes,
          .takes_rows_in_any_order = Always,
          .gradient = AttentionGradient,
          .features = AttentionFeatures};
}

OpRules Rules(For<Op::kAttentionBackward>) {
  return {.flops = AttentionFlops<AttentionBackwardOp>,
          .tiling = TileFirstTwoAxes<AttentionBackwardOp::kK>,
          .takes_layout = AttentionTakes,
          .features = CapFeatures};
}

}  // namespace memplan::ops
