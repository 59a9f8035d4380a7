#include "planner/import/common/product.h"

namespace memplan {
namespace {

// All axes but the last as one, if the strides allow.
std::optional<Tensor> AsRows(const Tensor& x) {
  const std::span<const int64_t> shape = x.shape;
  return Reshape(x, {ElementCount(shape.first(x.rank() - 1)), x.shape.back()});
}

}  // namespace

Dims Batched(const Tensor& like, int64_t rows, int64_t columns) {
  Dims shape(like.shape.begin(), like.shape.end() - 2);
  shape.append({rows, columns});
  return shape;
}

void Product(Emitter& call, Tensor a, Tensor b, std::optional<Tensor> bias,
             Tensor y, double alpha, double beta) {
  Require(a.rank() > 0 && b.rank() > 0);
  Attributes attributes;
  attributes.alpha = alpha;
  attributes.beta = beta;
  if (beta == 0) bias.reset();
  if (bias) bias = Must(Broadcast(Cast(call, *bias, y.dtype), y.shape));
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
  const auto batch = [&](const Tensor& x) {
    return Read(
        Must(Broadcast(x, Batched(y, x.shape[x.rank() - 2], x.shape.back()))));
  };
  call.Emit(Op::kMatmul, std::move(attributes),
            {batch(a), batch(b), Optional(bias), Write(y)});
}

}  // namespace memplan
