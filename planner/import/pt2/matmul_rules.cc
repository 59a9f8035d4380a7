// Matrix products and attention. Operands are cast to the result's type, from
// which they differ under autocast.

#include "planner/build/einsum.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

void Multiply(AtenCall& call, Tensor a, Tensor b,
              const OptionalTensor& bias = {}) {
  const Tensor y = call.Result();
  const DType dtype = call.Has("out_dtype") ? a.dtype : y.dtype;
  a = call.Cast(a, dtype);
  b = call.Cast(b, dtype);
  call.Product(a, b, y,
               {bias, Convert(call.Number("alpha", 1), y.dtype).real,
                Convert(call.Number("beta", 1), y.dtype).real});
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

// Of any attention operator, forward or backward.
AttentionOptions OptionsOf(const AtenCall& call, const Tensor& q,
                           const Tensor& k) {
  Require(call.Real("dropout_p", 0) == 0);
  AttentionOptions options{
      .mask =
          call.OptionalIn(call.Has("attn_bias") ? "attn_bias" : "attn_mask"),
      .causal = call.Flag("is_causal")};
  if (call.Has("scale")) options.scale = call.Number("scale").real;
  // The GPU's flash attention aligns its triangle with the last key.
  const llvm::StringRef name = call.node().name;
  Require(!options.causal || !name.contains("flash") || name.contains("cpu") ||
          q.shape[q.rank() - 2] == k.shape[k.rank() - 2]);
  return options;
}

// [B, H, L], from a kernel's log-sum-exp, which may be padded or have a fourth
// axis.
Tensor PerQuery(Tensor sums, int64_t queries) {
  if (sums.rank() == 4 && sums.shape[3] == 1) sums = Select(sums, 3, 0);
  Require(sums.rank() == 3 && sums.shape[2] >= queries);
  return Slice(sums, 2, 0, queries);
}

// Zeroes the results from `first` on, of any type, if they have elements.
void ZeroResults(AtenCall& call, size_t first) {
  for (size_t i = first; i < call.result_count(); ++i) {
    if (ElementCount(call.Expected(i).shape) == 0) continue;
    Tensor y = call.Result(i);
    if (y.dtype == DType::kU64) y.dtype = DType::kI64;
    call.Fill(y, 0);
  }
}

void LowerAttention(AtenCall& call) {
  Require(!call.Flag("return_debug_mask") &&
          call.node().overload != "quantized");
  const Tensor y = call.Result();
  const Tensor q = call.In("query");
  const Tensor k = call.In("key");
  const Tensor v = call.In("value");
  Require(y.rank() >= 2 && q.rank() >= 2 && k.rank() >= 2 && v.rank() >= 2);
  const auto read = [&](const Tensor& x, const Dims& shape) {
    return call.ReshapeOrCopy(BroadcastTo(x, shape), FourAxes(shape));
  };
  const auto read_heads = [&](const Tensor& x, bool grouped) {
    Dims shape = Batched(y, x.shape[x.rank() - 2], x.shape.back());
    if (grouped && y.rank() > 2 && k.rank() > 2 && v.rank() > 2) {
      shape[y.rank() - 3] =
          std::max(k.shape[k.rank() - 3], v.shape[v.rank() - 3]);
    }
    return read(call.Cast(x, y.dtype), shape);
  };
  const Builder::Qkv heads = {read_heads(q, false), read_heads(k, true),
                              read_heads(v, true)};
  const int64_t queries = y.shape[y.rank() - 2];
  AttentionOptions options = OptionsOf(call, q, k);
  if (options.mask) {
    options.mask =
        read(*options.mask, Batched(y, queries, k.shape[k.rank() - 2]));
  }
  bool padded = false;
  if (call.result_count() > 1 && ElementCount(call.Expected(1).shape) > 0) {
    options.log_sum_exp = PerQuery(call.Result(1), queries);
    padded = call.Expected(1).shape[2] > queries;
  }
  // The GPU's kernels also return the state of their dropout.
  ZeroResults(call, padded ? 1 : 2);
  call.Attention(heads.q, heads.k, heads.v, ViewAs(y, FourAxes(y.shape)),
                 options);
}

void LowerAttentionBackward(AtenCall& call) {
  const Tensor q = call.In("query");
  const Tensor k = call.In("key");
  const Dims wanted = call.Ints("grad_input_mask");
  // The fourth is the mask's gradient. Tensors of lengths mark a ragged batch.
  Require(q.rank() == 4 && k.rank() == 4 &&
          (wanted.size() < 4 || wanted[3] == 0) &&
          (!call.Has("cum_seq_q") ||
           ElementCount(call.In("cum_seq_q").shape) == 0));
  AttentionOptions options = OptionsOf(call, q, k);
  const Tensor v = call.In("value");
  const Tensor y = call.In("out");
  const Tensor dq = call.Result(0);
  options.log_sum_exp = call.In("logsumexp");
  // A joint graph decomposes the CPU's forward operator alone, and then passes
  // the attention weights here. Attend again, with dq as scratch.
  if (options.log_sum_exp->rank() == 4 && call.node().name.contains("cpu")) {
    options.log_sum_exp =
        call.Temporary(DType::kF32, {q.shape[0], q.shape[1], q.shape[2]});
    Require(q.dtype != DType::kF64);
    call.Attention(q, k, v, dq, options);
  }
  ZeroResults(call, 3);
  options.log_sum_exp = PerQuery(*options.log_sum_exp, q.shape[2]);
  call.AttentionBackward(call.In(0), {q, k, v}, y,
                         {dq, call.Result(1), call.Result(2)}, options);
}

}  // namespace

void AddMatmulRules(Rules& rules) {
  rules.Add("matmul linalg_matmul mm bmm mv dot vdot",
            [](AtenCall& call) { Multiply(call, call.In(0), call.In(1)); });
  rules.Add("addmm addmv baddbmm", [](AtenCall& call) {
    Multiply(call, call.In(1), call.In(2), call.In(0));
  });
  rules.Add("linear", [](AtenCall& call) {
    Tensor weight = call.In("weight");
    if (weight.rank() == 2) weight = Transpose(weight, 0, 1);
    Multiply(call, call.In(0), weight, call.OptionalIn("bias"));
  });
  rules.AddView("einsum", [](AtenCall& call) {
    const auto result = [&](const Dims& shape) {
      Require(shape == call.Expected().shape);
      return call.Result();
    };
    if (const auto view = Einsum(call, call.Text("equation", ""),
                                 call.List("tensors"), result)) {
      Require(view->shape == call.Expected().shape);
      call.Return(*view);
    }
  });
  rules.Add("scaled_dot_product_attention", LowerAttention);
  for (const char* kernel : {"flash_attention_for_cpu", "flash_attention",
                             "efficient_attention", "cudnn_attention"}) {
    const std::string name = Format("_scaled_dot_product_{0}", kernel);
    rules.Add(name, LowerAttention);
    rules.Add(name + "_backward", LowerAttentionBackward);
  }
}

}  // namespace memplan::pt2
