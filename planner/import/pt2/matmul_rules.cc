// Matrix products and attention. Operands are cast to the result's type, from
// which they differ under autocast.

#include <cmath>

#include "planner/import/common/product.h"
#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

void Multiply(Call& call, Tensor a, Tensor b,
              const std::optional<Tensor>& bias = {}) {
  const Tensor y = call.Result();
  const DType dtype = call.Has("out_dtype") ? a.dtype : y.dtype;
  a = Cast(call, a, dtype);
  b = Cast(call, b, dtype);
  Product(call, a, b, bias, y, Convert(call.Number("alpha", 1), y.dtype).real,
          Convert(call.Number("beta", 1), y.dtype).real);
}

void LowerLinear(Call& call) {
  Tensor weight = call.In("weight");
  if (weight.rank() == 2) weight = Transpose(weight, 0, 1);
  Multiply(call, call.In(0), weight, call.OptionalIn("bias"));
}

// [B, H, rows, columns], from a tensor with any number of batch axes.
Dims FourAxes(Dims shape) {
  while (shape.size() < 4) shape.insert(shape.begin(), 1);
  while (shape.size() > 4) {
    Require(CheckedElementCount(shape).has_value());
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  return shape;
}

void LowerAttention(Call& call) {
  Require(call.Real("dropout_p", 0) == 0);
  const Tensor y = call.Result();
  const Tensor q = call.In("query");
  const Tensor k = call.In("key");
  const Tensor v = call.In("value");
  Require(y.rank() >= 2 && q.rank() >= 2 && k.rank() >= 2 && v.rank() >= 2);
  const auto read = [&](const Tensor& x, const Dims& shape) {
    return Read(
        ReshapeOrCopy(call, Must(Broadcast(x, shape)), FourAxes(shape)));
  };
  const auto read_heads = [&](const Tensor& x, bool grouped) {
    Dims shape = Batched(y, x.shape[x.rank() - 2], x.shape.back());
    if (grouped && y.rank() > 2 && k.rank() > 2 && v.rank() > 2) {
      shape[y.rank() - 3] =
          std::max(k.shape[k.rank() - 3], v.shape[v.rank() - 3]);
    }
    return read(Cast(call, x, y.dtype), shape);
  };
  std::vector<Operand> operands = {read_heads(q, false),
                                   read_heads(k, true),
                                   read_heads(v, true),
                                   {},
                                   Write(Must(Reshape(y, FourAxes(y.shape)))),
                                   {}};
  if (call.Has("attn_mask")) {
    operands[3] = read(call.In("attn_mask"), Batched(y, y.shape[y.rank() - 2],
                                                     k.shape[k.rank() - 2]));
  }
  if (call.result_count() > 1) operands[5] = Write(call.Result(1));
  Attributes attributes;
  attributes.causal = call.Flag("is_causal");
  attributes.alpha =
      call.Real("scale", 1 / std::sqrt(static_cast<double>(q.shape.back())));
  call.Emit(Op::kAttention, std::move(attributes), std::move(operands));
}

}  // namespace

void AddMatmulRules(Rules& rules) {
  rules.Add("matmul linalg_matmul mm bmm mv dot vdot",
            [](Call& call) { Multiply(call, call.In(0), call.In(1)); });
  rules.Add("addmm addmv baddbmm", [](Call& call) {
    Multiply(call, call.In(1), call.In(2), call.In(0));
  });
  rules.Add("linear", LowerLinear);
  rules.Add(
      "scaled_dot_product_attention "
      "_scaled_dot_product_flash_attention_for_cpu",
      LowerAttention);
}

}  // namespace memplan::pt2
