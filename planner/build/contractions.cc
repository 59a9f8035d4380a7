// The builder's matrix products, convolutions, pools and attention.

#include <cmath>

#include "planner/build/builder.h"
#include "planner/build/pointwise.h"

namespace memplan {
namespace {

// All axes but the last as one, if the strides allow.
OptionalTensor AsRows(const Tensor& x) {
  const std::span<const int64_t> shape = x.shape;
  return Reshape(x, {ElementCount(shape.first(x.rank() - 1)), x.shape.back()});
}

Attributes WindowAttributes(const WindowOptions& window, Pooling pooling = {}) {
  return {.pooling = pooling,
          .window = window.size,
          .strides = window.strides,
          .pads_before = window.pads_before,
          .pads_after = window.pads_after,
          .dilations = window.dilations};
}

Attributes AttentionAttributes(const Tensor& q,
                               const AttentionOptions& options) {
  const auto width = static_cast<double>(q.shape.back());
  Attributes attributes{.safe = options.safe,
                        .alpha = options.scale.value_or(1 / std::sqrt(width)),
                        .causal = options.causal,
                        .guard = options.guard,
                        .soft_cap = options.soft_cap};
  if (options.ring_window) attributes.window = {*options.ring_window};
  if (options.ring_chunks) attributes.strides = attributes.window;
  return attributes;
}

Operand MaskOperand(const OptionalTensor& mask, const Tensor& q,
                    const Tensor& k) {
  Require(q.rank() == 4 && k.rank() == 4);
  if (!mask) return {};
  return Read(BroadcastTo(*mask, Batched(q, q.shape[2], k.shape[2])));
}

}  // namespace

void Builder::Matmul(const Tensor& a, const Tensor& b, const Tensor& y,
                     const MatmulOptions& options) {
  Require(a.rank() >= 2 && b.rank() >= 2 && y.rank() >= 2);
  const auto batched = [&](const Tensor& x) {
    return Read(
        BroadcastTo(x, Batched(y, x.shape[x.rank() - 2], x.shape.back())));
  };
  Emit(Op::kMatmul, {.alpha = options.alpha, .beta = options.beta},
       {batched(a), batched(b),
        options.bias ? Read(BroadcastTo(*options.bias, y.shape)) : Operand(),
        Write(y)});
}

void Builder::Product(Tensor a, Tensor b, Tensor y, MatmulOptions options) {
  Require(a.rank() > 0 && b.rank() > 0);
  OptionalTensor& bias = options.bias;
  if (options.beta == 0) bias.reset();
  if (bias) bias = BroadcastTo(Cast(*bias, y.dtype), y.shape);
  const auto add_result_axis = [&](size_t from_end) {
    Require(y.rank() >= from_end);
    if (bias) bias = Unsqueeze(*bias, y.rank() - from_end);
    y = Unsqueeze(y, y.rank() - from_end);
  };
  if (b.rank() == 1) {
    b = Unsqueeze(b, 1);
    add_result_axis(0);
  }
  if (a.rank() == 1) {
    a = Unsqueeze(a, 0);
    add_result_axis(1);
  }
  Require(y.rank() >= 2);
  // One tall product runs faster than a batch that shares b.
  if (b.rank() == 2 && AsRows(a) && AsRows(y) && (!bias || AsRows(*bias))) {
    a = *AsRows(a);
    y = *AsRows(y);
    if (bias) bias = AsRows(*bias);
  }
  Matmul(a, b, y, options);
}

void Builder::RoutedMatmul(const Tensor& x, const Tensor& w,
                           const Tensor& choices, const Tensor& y,
                           const OptionalTensor& bias) {
  Emit(Op::kRoutedMatmul, {},
       {Read(BroadcastTo(x, WithAxis(choices.shape, 2, x.shape.back()))),
        Read(w), Read(choices), Optional(bias), Write(y)});
}

void Builder::RoutedMatmulBackward(const Tensor& g, const Tensor& x,
                                   const Tensor& choices, const Tensor& dw) {
  Emit(Op::kRoutedMatmulBackward, {},
       {Read(g), Read(x), Read(choices), Write(dw)});
}

void Builder::Conv(const Tensor& x, const Tensor& weight, const Tensor& y,
                   const ConvOptions& options) {
  Attributes attributes = WindowAttributes(options.window);
  attributes.window.clear();
  attributes.groups = options.groups;
  attributes.transposed = options.transposed;
  Emit(Op::kConv, std::move(attributes),
       {Read(x), Read(weight), Optional(options.bias), Write(y)});
}

void Builder::Pool(Pooling pooling, const Tensor& x, const Tensor& y,
                   const WindowOptions& window, const OptionalTensor& indices) {
  Emit(Op::kPool, WindowAttributes(window, pooling),
       {Read(x), Write(y), Optional(indices, Access::kWrite)});
}

void Builder::PoolBackward(Pooling pooling, const Tensor& g, const Tensor& dx,
                           const WindowOptions& window) {
  Emit(Op::kPoolBackward, WindowAttributes(window, pooling),
       {Read(g), Write(dx)});
}

void Builder::Attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& y, const AttentionOptions& options) {
  // A ring's step has no mask, so its sinks take that place.
  const OptionalTensor& sinks = options.ring_sinks;
  const Operand mask = MaskOperand(
      sinks ? Unsqueeze(Unsqueeze(*sinks, 1), 2) : options.mask, q, k);
  Emit(Op::kAttention, AttentionAttributes(q, options),
       {Read(q), Read(k), Read(v), mask, Write(y),
        Optional(options.log_sum_exp, Access::kWrite)});
}

void Builder::AttentionBackward(const Tensor& g, const Qkv& inputs,
                                const Tensor& y, const Qkv& gradients,
                                const AttentionOptions& options) {
  const Operand mask = MaskOperand(options.mask, inputs.q, inputs.k);
  Emit(Op::kAttentionBackward, AttentionAttributes(inputs.q, options),
       {Read(g), Read(inputs.q), Read(inputs.k), Read(inputs.v), mask, Read(y),
        Optional(options.log_sum_exp), Write(gradients.q), Write(gradients.k),
        Write(gradients.v)});
}

void Builder::LinearAttention(const Qkv& inputs, const Tensor& state,
                              const Tensor& y,
                              const LinearAttentionOptions& options) {
  Emit(Op::kLinearAttention, {.alpha = options.scale},
       {Read(inputs.q), Read(inputs.k), Read(inputs.v), Read(options.decays),
        Optional(options.strengths), Write(y), Update(state)});
}

// With each pair along an axis of its own, a reversed view gives every element
// its partner.
Tensor Builder::Rope(const Tensor& x, const Tensor& cosines,
                     const Tensor& sines, const RopeOptions& options) {
  const size_t side = x.rank() - 1;
  const auto as_pairs = [&](const Tensor& whole) {
    Dims shape = whole.shape;
    shape.back() /= 2;
    shape.insert(shape.end() - (options.interleaved ? 0 : 1), 2);
    const Tensor split = ViewAs(whole, shape);
    return options.interleaved ? Transpose(split, side, side + 1) : split;
  };
  const Tensor pairs = as_pairs(x);
  const Tensor partners = Reverse(pairs, side);
  const bool signed_sines = sines.shape[sines.rank() - 2] == 2;
  OptionalTensor product;
  if (signed_sines && !options.fused)
    product = Apply(Function::kMul, {partners, sines}, x.dtype);
  Tensor y = options.result ? *options.result
                            : ViewAs(Temporary(x.dtype, pairs.shape), x.shape);
  const Tensor turned = as_pairs(y);
  if (product) {
    Map(Function::kMulAdd, {*product, pairs, cosines}, turned);
  } else if (signed_sines) {
    (partners * sines + pairs * cosines).Store(*this, turned);
  } else {
    const Pointwise first = Slice(pairs, side, 0, 1);
    const Pointwise second = Slice(pairs, side, 1, 1);
    (first * cosines - second * sines).Store(*this, Slice(turned, side, 0, 1));
    (second * cosines + first * sines).Store(*this, Slice(turned, side, 1, 1));
  }
  return y;
}

}  // namespace memplan
