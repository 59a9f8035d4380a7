#include "planner/models/attention.h"

#include <cmath>

#include "planner/models/facts.h"
#include "planner/models/layers.h"

namespace memplan::models {
namespace {

// Those that give the queries, and the keys and values if it has its own.
std::vector<Linear> InwardProjections(const Attention& a,
                                      const std::string& module,
                                      int64_t hidden) {
  std::vector<Linear> all = {
      {module + ".q_proj", a.Width(), hidden, Partition::kRows, a.qkv_bias}};
  const auto add = [&](const char* name) {
    all.push_back({module + name, a.kv_heads * a.head_size, hidden,
                   Partition::kKvRows, a.qkv_bias, a.kv_heads});
  };
  if (!a.source) add(".k_proj");
  if (!a.source && !a.values_from_keys) add(".v_proj");
  return all;
}

Linear OutwardProjection(const Attention& a, const std::string& module,
                         int64_t hidden) {
  return {module + ".o_proj", hidden, a.heads * a.head_size,
          Partition::kColumns, a.output_bias};
}

enum class Side : uint8_t { kQueries, kKeys };

std::string ModuleOf(const std::string& module, Side side, const char* kind) {
  return Format("{0}.{1}_{2}", module, side == Side::kKeys ? 'k' : 'q', kind);
}

Parameter QkNormWeight(const Attention& a, const std::string& module,
                       Side side) {
  const std::string name = ModuleOf(module, side, "norm.weight");
  if (a.qk_norm == QkNorm::kEachHead) return {name, {a.head_size}};
  if (side == Side::kQueries)
    return {name, {a.heads * a.head_size}, Partition::kRows};
  return {name, {a.kv_heads * a.head_size}, Partition::kKvRows, a.kv_heads};
}

Parameter SinksOf(const Attention& a, const std::string& module) {
  return {module + ".sinks", {a.heads}, Partition::kRows};
}

// One layer's queries, keys and values, as [tokens, batch, heads, head_size].
class HeadMaker {
 public:
  HeadMaker(DecoderBuilder& build, const Attention& attention,
            const std::string& module, const Tensor& x)
      : build_(build),
        a_(attention),
        module_(module),
        x_(x),
        layers_(InwardProjections(attention, module, x.shape[1])),
        linear_(build, module + ".qkv_proj", layers_),
        all_(linear_.All(x)) {}

  Builder::Qkv Make() {
    if (all_ && layers_.size() == 3 && !a_.gated && a_.growth.rate == 0 &&
        !a_.value_norm && a_.qk_norm != QkNorm::kAllHeads &&
        a_.qk_norm != QkNorm::kUnweighted) {
      return RotatedTogether();
    }
    Builder::Qkv made{.q = Grown(Prepared(Side::kQueries, Queries()))};
    if (a_.source) return made;
    const Tensor keys = Projected(1);
    made.k = Prepared(Side::kKeys, keys);
    made.v = a_.values_from_keys ? keys : Projected(2);
    if (a_.value_norm) made.v = Unweighted(module_ + ".v_norm", made.v);
    return made;
  }

  // After Make, if the attention is gated.
  const Tensor& gates() const { return gates_; }

 private:
  Tensor AsHeads(const Tensor& y) const {
    return ViewAs(y, {build_.tokens.local, build_.batch,
                      y.shape[1] / a_.head_size, a_.head_size});
  }

  Tensor Projected(size_t index) const {
    if (!all_) return AsHeads(linear_.One(index, x_));
    return AsHeads(
        Slice(*all_, 1, linear_.WidthOf(0, index), linear_.WidthOf(index)));
  }

  Tensor Queries() {
    Tensor y = Projected(0);
    if (!a_.gated) return y;
    gates_ = Slice(y, 2, 1, y.shape[2] / 2, 2);
    return Slice(y, 2, 0, y.shape[2] / 2, 2);
  }

  Tensor Unweighted(const std::string& module, const Tensor& y) const {
    return build_.spec.norm.Unweighted().Build(build_, module, y);
  }

  Tensor Rotated(const std::string& module, const Tensor& y) const {
    return a_.rope ? Rotate(build_, module, y, *a_.rope) : y;
  }

  Tensor Prepared(Side side, Tensor y) const {
    const Norm& norm = build_.spec.norm;
    const std::string norm_module = ModuleOf(module_, side, "norm");
    if (a_.qk_norm == QkNorm::kEachHead) y = norm.Build(build_, norm_module, y);
    if (a_.qk_norm == QkNorm::kAllHeads) {
      y = AsHeads(norm.BuildAcrossRanks(
          build_, QkNormWeight(a_, module_, side),
          build_.ReshapeOrCopy(y, {x_.shape[0], y.shape[2] * y.shape[3]})));
    }
    y = Rotated(ModuleOf(module_, side, "proj"), y);
    return a_.qk_norm == QkNorm::kUnweighted ? Unweighted(norm_module, y) : y;
  }

  Tensor Grown(const Tensor& q) const {
    if (a_.growth.rate == 0) return q;
    build_.Enter(module_, "mul", "grown");
    const Tensor at = Unsqueeze(Unsqueeze(build_.positions.of_tokens, 2), 3);
    const Pointwise periods(Function::kFloor, {(at + 1) / a_.growth.period});
    const Tensor factors = build_.Compute(
        ".factors", DType::kF32, at.shape,
        Pointwise(Function::kLog1p, {periods}) * a_.growth.rate + 1);
    return build_.Compute("", q.dtype, q.shape, q * factors);
  }

  // The queries and keys lie side by side, so one step rotates both.
  Builder::Qkv RotatedTogether() const {
    const Tensor all = AsHeads(*all_);
    const int64_t queries = a_.heads / build_.mesh.tp.size;
    const int64_t keys = (all.shape[2] - queries) / 2;
    const auto q = [&](const Tensor& x) { return Slice(x, 2, 0, queries); };
    const auto k = [&](const Tensor& x) { return Slice(x, 2, queries, keys); };
    Tensor both = Slice(all, 2, 0, queries + keys);
    if (a_.qk_norm == QkNorm::kEachHead) {
      both = build_.New(".normed", both.dtype, both.shape);
      build_.spec.norm.Build(build_, module_ + ".q_norm", q(all), q(both));
      build_.spec.norm.Build(build_, module_ + ".k_norm", k(all), k(both));
    }
    both = Rotated(module_ + ".qkv_proj", both);
    return {q(both), k(both), Slice(all, 2, queries + keys, keys)};
  }

  DecoderBuilder& build_;
  const Attention& a_;
  const std::string& module_;
  const Tensor& x_;
  std::vector<Linear> layers_;
  ColumnParallel linear_;
  // The outputs of all the layers, if one product gives them.
  std::optional<Tensor> all_;
  Tensor gates_;
};

}  // namespace

std::vector<Parameter> Attention::Parameters(int64_t layer,
                                             int64_t hidden) const {
  const std::string module = LayerName(layer) + ".self_attn";
  std::vector<Linear> layers = InwardProjections(*this, module, hidden);
  layers.push_back(OutwardProjection(*this, module, hidden));
  std::vector<Parameter> all = ParametersOf(layers);
  if (qk_norm == QkNorm::kEachHead || qk_norm == QkNorm::kAllHeads) {
    all.push_back(QkNormWeight(*this, module, Side::kQueries));
    if (!source) all.push_back(QkNormWeight(*this, module, Side::kKeys));
  }
  if (sinks) all.push_back(SinksOf(*this, module));
  return all;
}

Tensor Attention::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                        const std::optional<Tensor>& residual) const {
  const std::string module = LayerName(layer) + ".self_attn";
  HeadMaker maker(build, *this, module, x);
  const Builder::Qkv qkv = maker.Make();
  build.Enter(module, "attention");
  const bool decodes = build.caches != nullptr && !build.caches->prefills();
  Scores scores{
      .scale = scale.value_or(1 / std::sqrt(static_cast<double>(head_size))),
      .window = decodes ? decode_window : window,
      .chunked = chunked,
      .soft_cap = soft_cap,
      .source = source};
  if (sinks) scores.sinks = ParameterToCompute(build, SinksOf(*this, module));
  Tensor y = Attend(build, layer, qkv, scores);
  if (gated) {
    build.Enter(module, "mul", "gated");
    y = build.Compute("", y.dtype, y.shape,
                      y * Pointwise(Function::kSigmoid, {maker.gates()}));
  }
  return RowParallel(build, OutwardProjection(*this, module, x.shape[1]),
                     ViewAs(y, {x.shape[0], y.shape[2] * y.shape[3]}), residual,
                     "attended");
}

std::string Attention::Facts() const {
  return Format(" attention {0} {1} {2} {3} {4} {5}{6}", heads, kv_heads,
                head_size, qkv_bias, output_bias, qk_norm != QkNorm::kNone,
                OptionFacts());
}

std::string Attention::OptionFacts() const {
  return Fact("all_heads", qk_norm == QkNorm::kAllHeads) +
         Fact("unweighted", qk_norm == QkNorm::kUnweighted) +
         Fact("chunked", chunked) + Fact("scale", scale.value_or(0)) +
         Fact("soft_cap", soft_cap) + Fact("sinks", sinks) +
         Fact("rope", rope ? static_cast<double>(*rope) : -1) +
         Fact("growth", growth.rate) + Fact("period", growth.period, 1) +
         Fact("gated", gated) + Fact("value_norm", value_norm) +
         Fact("values_from_keys", values_from_keys) +
         Fact("source", static_cast<double>(source.value_or(-1)), -1);
}

}  // namespace memplan::models
