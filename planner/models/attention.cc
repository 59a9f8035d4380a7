#include "planner/models/attention.h"

#include <cmath>

#include "planner/models/layers.h"

namespace memplan::models {
namespace {

std::vector<Linear> ProjectionsOf(const Attention& a, const std::string& module,
                                  int64_t hidden) {
  const int64_t keys = a.kv_heads * a.head_size;
  return {{module + ".q_proj", a.Width(), hidden, Partition::kRows, a.qkv_bias},
          {module + ".k_proj", keys, hidden, Partition::kKvRows, a.qkv_bias},
          {module + ".v_proj", keys, hidden, Partition::kKvRows, a.qkv_bias},
          {module + ".o_proj", hidden, a.Width(), Partition::kColumns,
           a.output_bias}};
}

// `all` has the queries, keys and values side by side, so that one step rotates
// the first two.
Builder::Qkv SplitHeads(DecoderBuilder& build, const Attention& attention,
                        const std::string& module, const Tensor& all) {
  const int64_t queries = attention.heads / build.mesh.tp.size;
  const int64_t keys = (all.shape[2] - queries) / 2;
  const auto q = [&](const Tensor& x) { return Slice(x, 2, 0, queries); };
  const auto k = [&](const Tensor& x) { return Slice(x, 2, queries, keys); };
  Tensor both = Slice(all, 2, 0, queries + keys);
  if (attention.qk_norm) {
    both = build.New(".normed", both.dtype, both.shape);
    RmsNorm(build, module + ".q_norm", q(all), q(both));
    RmsNorm(build, module + ".k_norm", k(all), k(both));
  }
  both = Rotate(build, module + ".qkv_proj", both);
  return {q(both), k(both), Slice(all, 2, queries + keys, keys)};
}

Builder::Qkv ProjectHeads(DecoderBuilder& build, const Attention& attention,
                          const std::string& module,
                          const ColumnParallel& linear, const Tensor& x) {
  const auto as_heads = [&](const Tensor& y) {
    const int64_t size = attention.head_size;
    return ViewAs(y,
                  {build.tokens.local, build.batch, y.shape[1] / size, size});
  };
  if (const std::optional<Tensor> all = linear.All(x)) {
    return SplitHeads(build, attention, module, as_heads(*all));
  }
  const auto rotated = [&](size_t index, const std::string& prefix) {
    Tensor y = as_heads(linear.One(index, x));
    if (attention.qk_norm) y = RmsNorm(build, prefix + "_norm", y);
    return Rotate(build, prefix + "_proj", y);
  };
  return {rotated(0, module + ".q"), rotated(1, module + ".k"),
          as_heads(linear.One(2, x))};
}

}  // namespace

std::vector<Parameter> Attention::Parameters(int64_t layer,
                                             int64_t hidden) const {
  const std::string module = LayerName(layer) + ".self_attn";
  std::vector<Parameter> all =
      ParametersOf(ProjectionsOf(*this, module, hidden));
  for (const char* norm : {".q_norm", ".k_norm"}) {
    if (qk_norm) all.push_back(NormWeight(module + norm, head_size));
  }
  return all;
}

Tensor Attention::Build(DecoderBuilder& build, int64_t layer, const Tensor& x,
                        const Tensor& residual) const {
  const std::string module = LayerName(layer) + ".self_attn";
  const std::vector<Linear> all =
      ProjectionsOf(*this, module, build.spec.hidden);
  const ColumnParallel linear(build, module + ".qkv_proj",
                              {all[0], all[1], all[2]});
  const Builder::Qkv qkv = ProjectHeads(build, *this, module, linear, x);
  build.Enter(module, "attention");
  const double scale = 1 / std::sqrt(static_cast<double>(head_size));
  Tensor y;
  if (build.caches != nullptr) {
    y = build.caches->Attend(layer, qkv, scale,
                             build.caches->prefills() ? window : decode_window);
  } else {
    y = build.Temporary(qkv.q.dtype, qkv.q.shape);
    build.Attention(HeadsFirst(qkv.q), HeadsFirst(qkv.k), HeadsFirst(qkv.v),
                    HeadsFirst(y),
                    {.scale = scale, .causal = true, .ring_window = window});
  }
  return RowParallel(build, all[3],
                     ViewAs(y, {x.shape[0], y.shape[2] * y.shape[3]}), residual,
                     "attended");
}

}  // namespace memplan::models
