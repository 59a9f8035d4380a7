// Attention and rotary embeddings: the standard's and ONNX Runtime's.

#include <algorithm>
#include <cmath>

#include "planner/import/onnx/compute/quantized.h"
#include "planner/import/onnx/scope.h"

namespace memplan::onnx {
namespace {

// [B, H, L, D], from that or from [B, L, H * D].
Dims HeadShape(const Dims& shape, int64_t heads) {
  if (shape.size() == 4) return shape;
  return {shape[0], heads, shape[1], Divide(shape[2], heads)};
}

Tensor AsHeads(const Tensor& x, int64_t heads) {
  if (x.rank() == 4) return x;
  const Dims shape = HeadShape(x.shape, heads);
  return Transpose(ViewAs(x, {shape[0], shape[2], shape[1], shape[3]}), 1, 2);
}

// The length of the cache at `input`, whose last axis but one counts tokens.
int64_t PastLength(const OnnxCall& call, size_t input) {
  if (!call.Has(input)) return 0;
  const Dims& shape = RankedShape(call, input, 4, 5);
  return shape[shape.size() - 2];
}

Dims WithLength(Dims shape, int64_t length) {
  shape[shape.size() - 2] = length;
  return shape;
}

// The past keys or values at `input`, then `x`, in the result `index`.
Tensor Extend(OnnxCall& call, size_t input, const Tensor& x, size_t index) {
  if (!call.Has(input) && !call.Wants(index)) return x;
  const int64_t past = PastLength(call, input);
  Tensor all =
      call.Wants(index)
          ? call.Result(index)
          : call.Temporary(x.dtype,
                           WithLength(x.shape, CheckedAdd(past, x.shape[2])));
  call.Concat({call.Has(input) ? call.In(input) : Slice(x, 2, 0, 0), x}, 2,
              all);
  return all;
}

// Gathers the conditions on which keys a query sees into the primitive's mask.
class MaskedAttention {
 public:
  MaskedAttention(OnnxCall& call, Tensor q, Tensor k, Tensor v)
      : call_(call), q_(std::move(q)), k_(std::move(k)), v_(std::move(v)) {}

  // A bool mask keeps its true places, and any other is added to the scores.
  void Mask(const Tensor& mask) {
    if (!mask_) {
      mask_ = mask;
      return;
    }
    const Tensor& old = *mask_;
    BroadcastShapes(old.shape, mask.shape);  // Refuses a mask that cannot fit.
    const bool old_selects = old.dtype == DType::kBool;
    const bool selects = mask.dtype == DType::kBool;
    const DType dtype = selects ? old.dtype : mask.dtype;
    if (selects == old_selects) {
      mask_ = call_.Apply(selects ? Function::kLogicalAnd : Function::kAdd,
                          {old, mask}, dtype);
    } else {
      mask_ = call_.Apply(
          Function::kWhere,
          {selects ? mask : old, selects ? old : mask, -HUGE_VAL}, dtype);
    }
  }

  // Whether each key's position stands in the relation to `bound`.
  Tensor CompareKeys(Function relation, const Tensor& bound) {
    return call_.Apply(relation, {call_.Iota({k_.shape[2]}), bound},
                       DType::kBool);
  }

  // Query i sees the keys in the relation to position first + i, counted from
  // the batch's `base` if there is one.
  void Bound(Function relation, int64_t first,
             const OptionalTensor& base = {}) {
    if (!base && relation == Function::kLe) {
      if (first >= k_.shape[2] - 1) return;
      if (first == 0) {
        causal_ = true;
        return;
      }
    }
    Tensor bound = call_.Iota({q_.shape[2], 1}, first);
    if (base) bound = call_.Apply(Function::kAdd, {*base, bound}, DType::kI64);
    Mask(CompareKeys(relation, bound));
  }

  // ONNX Runtime's mask: a length or a row of flags for each batch entry, or
  // flags for each query. What it hides has a finite penalty.
  void Penalize(const Tensor& given) {
    const int64_t batch = q_.shape[0];
    Require(given.rank() >= 1 && given.rank() <= 3 && given.shape[0] == batch);
    Tensor keep = given;
    while (keep.rank() < 4) keep = Unsqueeze(keep, 1);
    if (given.rank() == 1) keep = CompareKeys(Function::kLt, keep);
    Mask(call_.Apply(Function::kWhere,
                     {keep, 0, call_.Real("mask_filter_value", -10000)},
                     AccumulatorType(q_.dtype)));
  }

  // Unless `scaled`, the scale has its default.
  void Emit(bool scaled) {
    AttentionOptions options{.mask = mask_, .causal = causal_};
    if (scaled) options.scale = call_.Real("scale");
    call_.Attention(q_, k_, v_, AsHeads(call_.Result(), q_.shape[1]), options);
  }

 private:
  OnnxCall& call_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  OptionalTensor mask_;
  bool causal_ = false;
};

// The result, the two caches of `length` tokens and the scores, from the
// operands' shapes as heads.
void DeclareAttention(OnnxCall& call, const Dims& q, const Dims& k,
                      const Dims& v, int64_t length, bool merged, Type key_type,
                      Type value_type) {
  const Type type = call.TypeOf(0);
  call.Declare(0, type,
               merged ? Dims{q[0], q[2], CheckedMul(q[1], v[3])}
                      : Dims{q[0], q[1], q[2], v[3]});
  call.Declare(1, key_type, WithLength(k, length));
  call.Declare(2, value_type, WithLength(v, length));
  call.Declare(3, type, {q[0], q[1], q[2], length});
}

void LowerAttention(OnnxCall& call) {
  const size_t rank = RankedShape(call, 0, 3, 4).size();
  const auto heads = [&](size_t input, llvm::StringRef count) {
    return HeadShape(RankedShape(call, input, rank, rank), call.Int(count, 0));
  };
  const Dims q = heads(0, "q_num_heads");
  const Dims k = heads(1, "kv_num_heads");
  const Dims v = heads(2, "kv_num_heads");
  const int64_t past = PastLength(call, 4);
  const int64_t length = CheckedAdd(past, k[2]);
  DeclareAttention(call, q, k, v, length, rank == 3, call.TypeOf(1),
                   call.TypeOf(2));
  Require(call.Real("softcap", 0) == 0 && !call.Wants(3));

  Tensor keys = Extend(call, 4, AsHeads(call.In(1), k[1]), 1);
  Tensor values = Extend(call, 5, AsHeads(call.In(2), v[1]), 2);
  Require(values.shape[2] == length);
  const OptionalTensor mask = call.OptionalIn(3);
  if (mask && mask->rank() > 0 && mask->shape.back() < length) {
    // A short mask hides the keys after it. The standard also has masks
    // broadcast, so one of extent 1 is ambiguous.
    Require(mask->shape.back() > 1);
    keys = Slice(keys, 2, 0, mask->shape.back());
    values = Slice(values, 2, 0, mask->shape.back());
  }
  MaskedAttention attention(call, AsHeads(call.In(0), q[1]), keys, values);
  // The queries are the last of a batch entry's valid tokens, if those are
  // counted, and otherwise follow the past.
  OptionalTensor valid = call.OptionalIn(6);
  if (valid) {
    Require(!call.Has(4));
    valid = ViewAs(*valid, {q[0], 1, 1, 1});
    attention.Mask(attention.CompareKeys(Function::kLt, *valid));
  }
  const int64_t first = valid ? -q[2] : past;
  const int64_t left = call.Int("left_window_size", -1);
  const int64_t right =
      call.Flag("is_causal") ? 0 : call.Int("right_window_size", -1);
  if (right >= 0)
    attention.Bound(Function::kLe, CheckedAdd(first, right), valid);
  if (left >= 0)
    attention.Bound(Function::kGe, CheckedAdd(first, -left), valid);
  if (mask) attention.Mask(*mask);
  attention.Emit(call.HasAttribute("scale"));
}

// What ONNX Runtime's Attention and MultiHeadAttention end with. Input 5 is a
// bias, unless it is the padding.
void AttendMasked(OnnxCall& call, MaskedAttention attention, int64_t past,
                  size_t padding_input) {
  if (call.Has(padding_input)) attention.Penalize(call.In(padding_input));
  if (padding_input != 5 && call.Has(5)) attention.Mask(call.In(5));
  if (call.Flag("unidirectional")) attention.Bound(Function::kLe, past);
  attention.Emit(call.Real("scale", 0) != 0);
}

void LowerMultiHeadAttention(OnnxCall& call) {
  const int64_t heads = call.Int("num_heads");
  // Rank 5 packs several operands: [B, L, H, count, D].
  const auto shape_of = [&](size_t input) {
    while (input > 0 && !call.Has(input)) --input;
    const Dims& x = RankedShape(call, input, 3, 5);
    return x.size() == 5 ? Dims{x[0], x[2], x[1], x[4]} : HeadShape(x, heads);
  };
  const Dims q = shape_of(0);
  const Dims k = shape_of(1);
  const int64_t past = PastLength(call, 6);
  // With a past length as an input, the cache has room for the new tokens.
  const int64_t length = call.Has(8) ? past : CheckedAdd(past, k[2]);
  DeclareAttention(call, q, k, shape_of(2), length, true, call.TypeOf(0),
                   call.TypeOf(0));
  Require(call.Has(1) && call.Has(2) && !call.Has(8) && !call.Has(9) &&
          !call.Wants(3));
  Require(!call.Flag("unidirectional") || q[2] == k[2]);

  std::vector<Tensor> operands;
  int64_t biased = 0;
  for (size_t input = 0; input < 3; ++input) {
    Tensor x = call.In(input);
    Require(x.rank() == 3 ||
            (x.rank() == 4 && input > 0 && !call.Has(3) && !call.Has(6)));
    if (call.Has(3)) {
      Require(x.shape[2] <= RankedShape(call, 3, 1, 1)[0] - biased);
      x = call.Apply(Function::kAdd,
                     {x, Slice(call.In(3), 0, biased, x.shape[2])}, x.dtype);
      biased += x.shape[2];
    }
    operands.push_back(AsHeads(x, heads));
  }
  AttendMasked(call,
               {call, operands[0], Extend(call, 6, operands[1], 1),
                Extend(call, 7, operands[2], 2)},
               past, 4);
}

// Of an operator that projects its input with one weight. Gives the widths of
// queries, keys and values.
Dims DeclareSelfAttention(OnnxCall& call, Type type, size_t past_input) {
  const Dims& x = RankedShape(call, 0, 3, 3);
  const int64_t heads = call.Int("num_heads");
  const int64_t columns = RankedShape(call, 1, 2, 2)[1];
  Dims widths = call.Ints("qkv_hidden_sizes");
  if (widths.empty()) widths.assign(3, Divide(columns, 3));
  if (widths.size() != 3 || std::ranges::min(widths) < 0 ||
      CheckedSum(widths) != columns) {
    Refuse("its qkv_hidden_sizes do not add up to its weight's {0} columns",
           columns);
  }
  const int64_t past = PastLength(call, past_input);
  const int64_t length =
      call.Flag("past_present_share_buffer") ? past : CheckedAdd(past, x[1]);
  call.Declare(0, type, {x[0], x[1], widths[2]});
  call.Declare(1, type, {2, x[0], heads, length, Divide(widths[1], heads)});
  return widths;
}

// QAttention has the same first inputs, of which two are quantised.
void LowerSelfAttention(OnnxCall& call, bool quantized) {
  const size_t past = quantized ? 8 : 4;
  const Type type = call.TypeOf(quantized ? 2 : 0);
  const Dims widths = DeclareSelfAttention(call, type, past);
  Require(!call.Has(past) && !call.Wants(1) && !call.Flag("do_rotary"));
  const auto factor = [&](size_t input) {
    if (!quantized) return call.In(input);
    return Dequantized(call, input, {input + 3, input + 6}, -1, type.dtype());
  };
  const Tensor x = factor(0);
  const Tensor all =
      call.Temporary(x.dtype, ProductShape(x.shape, call.Shape(1)));
  call.Product(x, factor(1), all, {call.OptionalIn(2)});
  const auto part = [&](int64_t start, int64_t width) {
    return AsHeads(Slice(all, 2, start, width), call.Int("num_heads"));
  };
  AttendMasked(call,
               {call, part(0, widths[0]), part(widths[0], widths[1]),
                part(widths[0] + widths[1], widths[2])},
               0, quantized ? 5 : 3);
}

// Whether the file gives the old and the new keys the same number or symbol.
bool DeclaresCapacity(const OnnxCall& call) {
  if (!call.Has(3) || !call.Wants(1)) return false;
  const Site& site = call.site();
  const SourceExtent past = site.scope.StatedExtent(site.node.inputs[3], 2);
  const SourceExtent present = site.scope.StatedExtent(site.node.outputs[1], 2);
  if (!past.symbol.empty()) return present.symbol == past.symbol;
  return past.number == call.Shape(3)[2] && present.number == past.number;
}

void SizeGroupQueryAttention(OnnxCall& call) {
  const Dims& x = RankedShape(call, 0, 3, 3);
  const int64_t heads = call.Int("num_heads");
  const int64_t groups = call.Int("kv_num_heads");
  // Without a key, the first input packs queries, keys and values.
  const int64_t width = Divide(
      x[2], call.Has(1) ? heads : CheckedAdd(heads, CheckedMul(2, groups)));
  const int64_t past = PastLength(call, 3);
  // A cache may be quantised, and its heads packed.
  const bool cached = call.Has(3);
  const Dims cache =
      cached ? RankedShape(call, 3, 4, 4) : Dims{x[0], groups, 0, width};
  const Type type = call.TypeOf(cached ? 3 : 0);
  call.DeclareShape({x[0], x[1], CheckedMul(heads, width)});
  // The new cache is as long as the old or as the total, whichever is more: one
  // of a fixed capacity keeps it, and a full one grows by the new tokens. If
  // the total is data, only the model's declared shapes tell which this is.
  ExtentRange length{past, CheckedAdd(past, x[1])};
  const bool slides = call.Flag("sliding_window_cache");
  if (!slides && call.IsConstant(6)) {
    length.least = length.most = std::max(past, call.ConstantNumber(6).integer);
  } else if (slides || DeclaresCapacity(call)) {
    length.most = past;
  }
  const int64_t extent =
      length.least == length.most ? length.most : kUnknownExtent;
  call.DeclareWithin(1, type, WithLength(cache, extent), length);
  call.DeclareWithin(2, type, WithLength(cache, extent), length);
  call.Declare(3, call.TypeOf(0), {x[0], heads, x[1], length.most});
}

void SizeLinearAttention(OnnxCall& call) {
  const Dims q = HeadShape(RankedShape(call, 0, 3, 3), call.Int("q_num_heads"));
  const int64_t own = call.Int("v_num_heads", 0);
  const Dims v = HeadShape(RankedShape(call, 2, 3, 3),
                           own > 0 ? own : call.Int("kv_num_heads"));
  const Type state = call.TypeOf(call.Has(3) ? 3 : 0);
  call.DeclareShape({q[0], q[2], CheckedMul(own > 0 ? own : q[1], v[3])});
  call.Declare(1, state, {q[0], v[1], q[3], v[3]});
  call.Declare(2, state, {q[0], q[2], v[1], q[3], v[3]});
}

// Turns the first pairs of each head by angles whose cosines and sines are at
// `tables` and the input after it: [B, L, pairs], or rows chosen by
// `positions`.
void Rotate(OnnxCall& call, int64_t heads, size_t tables,
            const OptionalTensor& positions) {
  const Tensor x = AsHeads(call.In(0), heads);
  const Tensor y = AsHeads(call.Result(), heads);
  const int64_t given = call.Int("rotary_embedding_dim", 0);
  const int64_t width = given == 0 ? x.shape[3] : given;
  const int64_t pairs = width / 2;
  Require(IsFloat(x.dtype) && pairs > 0 && width % 2 == 0 &&
          width <= x.shape[3]);
  const auto angles = [&](size_t input) {
    Tensor table = call.In(input);
    Require(table.rank() > 0 && table.shape.back() == pairs);
    if (positions) {
      const Tensor rows = call.Temporary(
          table.dtype, WithAxis(positions->shape, positions->rank(), pairs));
      GatherRows(call, table, *positions, rows);
      table = rows;
    }
    Require(table.rank() == 3);
    return Unsqueeze(Unsqueeze(table, 1), 3);
  };
  const Tensor cos = angles(tables);
  const Tensor sin = angles(tables + 1);
  call.Rope(Slice(x, 3, 0, width), cos, sin,
            {.interleaved = call.Flag("interleaved"),
             .result = Slice(y, 3, 0, width)});
  if (const int64_t rest = x.shape[3] - width; rest > 0) {
    call.Copy(Slice(x, 3, width, rest), Slice(y, 3, width, rest));
  }
}

void LowerRuntimeRotaryEmbedding(OnnxCall& call) {
  DeclareLikeInput(call);
  Require(!call.Flag("is_packed_batching") && call.Real("scale", 1) == 1);
  const Dims& x = RankedShape(call, 0, 3, 4);
  int64_t heads = call.Int("num_heads", 0);
  if (call.Int("rotary_embedding_dim", 0) == 0) {
    heads = Divide(x.back(), CheckedMul(2, RankedShape(call, 2, 2, 2)[1]));
  }
  Tensor positions = call.In(1);
  // One number is the position of the first token.
  if (positions.rank() < 2) {
    positions = call.Apply(
        Function::kAdd,
        {ViewAs(positions, {}), call.Iota({1, x[x.size() - 2]})}, DType::kI64);
  }
  Rotate(call, heads, 2, positions);
}

}  // namespace

void AddAttentionRules(Rules& rules) {
  rules.Add("Attention", LowerAttention);
  rules.Add("RotaryEmbedding", [](OnnxCall& call) {
    RankedShape(call, 0, 3, 4);
    DeclareLikeInput(call);
    Rotate(call, call.Int("num_heads", 0), 1, call.OptionalIn(3));
  });
  rules.Add("com.microsoft.Attention", LowerSelfAttention, /*quantized=*/false);
  rules.Add("com.microsoft.MultiHeadAttention", LowerMultiHeadAttention);
  rules.Add("com.microsoft.RotaryEmbedding", LowerRuntimeRotaryEmbedding);
  rules.Add("com.microsoft.QAttention", LowerSelfAttention, /*quantized=*/true);
  rules.AddPlanned("com.microsoft.GroupQueryAttention",
                   SizeGroupQueryAttention);
  rules.AddPlanned("LinearAttention", SizeLinearAttention);
}

}  // namespace memplan::onnx
