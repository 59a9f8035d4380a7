#include "planner/import/hf/layers.h"

#include <cmath>
#include <limits>
#include <utility>

#include "planner/import/hf/linear.h"

namespace memplan::hf {
namespace {

// The result is new unless `y` is given.
Tensor RmsNorm(Pass& pass, const std::string& module, const Tensor& x,
               std::optional<Tensor> y = std::nullopt) {
  pass.Enter(module, "rms_norm");
  const Tensor weight =
      ParameterToCompute(pass, {module + ".weight", {x.shape.back()}});
  if (!y) y = pass.Temporary(x.dtype, x.shape);
  pass.Emit(
      Op::kNorm, {.epsilon = pass.config.norm_epsilon},
      {Read(x), Read(Must(Broadcast(weight, x.shape))), {}, Write(*y), {}, {}});
  return *y;
}

// For all of this rank's tokens.
Tensor NormOfHidden(Pass& pass, const std::string& module,
                    const Tensor& hidden) {
  Tensor y = RmsNorm(pass, module, hidden);
  return pass.tokens.scattered ? pass.AllGather(y, pass.mesh.tp.communicator)
                               : y;
}

// Each half of a head turns into the other, which a reversed view gives.
Tensor Rotate(Pass& pass, const std::string& module, const Tensor& x,
              const Rotation& rotation) {
  pass.Enter(module, "rope", "rotated");
  const Tensor halves =
      ViewAs(x, {x.shape[0], x.shape[1], x.shape[2], 2, x.shape[3] / 2});
  if (pass.fuses()) {
    return ViewAs(pass.Compute("", x.dtype, halves.shape,
                               Reverse(halves, 3) * rotation.sines +
                                   halves * rotation.cosines),
                  x.shape);
  }
  const Tensor turned =
      pass.Apply(Function::kMul, {Reverse(halves, 3), rotation.sines}, x.dtype);
  return ViewAs(pass.Apply(Function::kMulAdd,
                           {turned, halves, rotation.cosines}, x.dtype),
                x.shape);
}

// Each is [tokens, batch, heads, head_size].
struct Heads {
  Tensor q;
  Tensor k;
  Tensor v;
};

Tensor AsHeads(const Pass& pass, const Tensor& x) {
  const int64_t size = pass.config.head_size;
  return ViewAs(
      x, {pass.tokens.local, pass.recipe.batch, x.shape[1] / size, size});
}

// `all` has the queries, keys and values side by side, and one step turns the
// first two.
Heads SplitHeads(Pass& pass, const std::string& module, const Tensor& all,
                 const Rotation& rotation) {
  const int64_t queries = pass.config.heads / pass.mesh.tp.size;
  const int64_t keys = (all.shape[2] - queries) / 2;
  const auto q = [&](const Tensor& x) { return Slice(x, 2, 0, queries); };
  const auto k = [&](const Tensor& x) { return Slice(x, 2, queries, keys); };
  Tensor both = Slice(all, 2, 0, queries + keys);
  if (pass.config.head_norms) {
    both = pass.New(".normed", both.dtype, both.shape);
    RmsNorm(pass, module + ".q_norm", q(all), q(both));
    RmsNorm(pass, module + ".k_norm", k(all), k(both));
  }
  both = Rotate(pass, module + ".qkv_proj", both, rotation);
  return {q(both), k(both), Slice(all, 2, queries + keys, keys)};
}

Heads ProjectHeads(Pass& pass, const std::string& module, const Tensor& x,
                   const Rotation& rotation) {
  const Config& config = pass.config;
  const int64_t kv_features = config.kv_heads * config.head_size;
  const ColumnParallel linear(pass, module, "qkv_proj",
                              {{"q_proj", config.heads * config.head_size},
                               {"k_proj", kv_features, Cut::kKvRows},
                               {"v_proj", kv_features, Cut::kKvRows}},
                              config.qkv_bias);
  if (const std::optional<Tensor> all = linear.All(x)) {
    return SplitHeads(pass, module, AsHeads(pass, *all), rotation);
  }
  const auto turned = [&](size_t layer, const std::string& prefix) {
    Tensor y = AsHeads(pass, linear.One(layer, x));
    if (config.head_norms) y = RmsNorm(pass, prefix + "_norm", y);
    return Rotate(pass, prefix + "_proj", y, rotation);
  };
  return {turned(0, module + ".q"), turned(1, module + ".k"),
          AsHeads(pass, linear.One(2, x))};
}

// Adds its result to `hidden`, as does Mlp.
Tensor SelfAttention(Pass& pass, int64_t layer, const Tensor& hidden,
                     const Rotation& rotation, const Attend& attend) {
  const Config& config = pass.config;
  const std::string module = LayerName(layer) + ".self_attn";
  const Tensor x =
      NormOfHidden(pass, LayerName(layer) + ".input_layernorm", hidden);
  const auto [q, k, v] = ProjectHeads(pass, module, x, rotation);
  pass.Enter(module, "attention");
  const Tensor y = attend(layer, q, k, v);
  return RowParallel(pass, module + ".o_proj",
                     ViewAs(y, {x.shape[0], q.shape[2] * q.shape[3]}),
                     config.heads * config.head_size, config.output_bias,
                     hidden, "attended");
}

// The activation of the gate, times the other projection.
Tensor Gated(Pass& pass, const std::string& module, const Tensor& x) {
  const Config& config = pass.config;
  const ColumnParallel linear(
      pass, module, "gate_up_proj",
      {{"gate_proj", config.intermediate}, {"up_proj", config.intermediate}},
      config.mlp_bias);
  if (!pass.fuses()) {
    const Tensor gate = linear.One(0, x);
    pass.Enter(module + ".act_fn", "activation");
    const Tensor opened = pass.Apply(config.activation, {gate}, x.dtype);
    const Tensor up = linear.One(1, x);
    pass.Enter(module, "mul", "gated");
    return pass.Apply(Function::kMul, {opened, up}, x.dtype);
  }
  const std::optional<Tensor> both = linear.All(x);
  const auto half = [&](int64_t index) {
    if (!both) return linear.One(index, x);
    return Slice(*both, 1, index * both->shape[1] / 2, both->shape[1] / 2);
  };
  const Tensor gate = half(0);
  const Tensor up = half(1);
  pass.Enter(module, "mul", "gated");
  return pass.Compute("", x.dtype, gate.shape,
                      Pointwise(config.activation, {gate}) * up);
}

Tensor Mlp(Pass& pass, int64_t layer, const Tensor& hidden) {
  const std::string module = LayerName(layer) + ".mlp";
  const Tensor x = NormOfHidden(
      pass, LayerName(layer) + ".post_attention_layernorm", hidden);
  return RowParallel(pass, module + ".down_proj", Gated(pass, module, x),
                     pass.config.intermediate, pass.config.mlp_bias, hidden,
                     "output");
}

Parameter TableOf(const Config& config, const std::string& module) {
  return {module + ".weight", {config.vocabulary, config.hidden}, Cut::kRows};
}

Tensor LanguageHead(Pass& pass, const Tensor& x) {
  pass.Enter("lm_head", "linear");
  const std::string module =
      pass.config.tied_embeddings ? kEmbedding : "lm_head";
  const Tensor y =
      Project(pass, module, TableOf(pass.config, module), x, std::nullopt);
  return ViewAs(
      y, {y.shape[0] / pass.recipe.batch, pass.recipe.batch, y.shape[1]});
}

Tensor RopeConstant(Pass& pass, const std::string& detail, const Dims& shape,
                    const std::vector<float>& values) {
  const std::string name = "model.rotary_emb." + detail;
  return pass.stage.Shared(name, [&] {
    const Tensor x = pass.New(name, DType::kF32, shape, BufferRole::kParameter,
                              Space::kWeight);
    pass.graph().storages.back().contents = [values](ByteSink sink) {
      sink({reinterpret_cast<const char*>(values.data()),
            values.size() * sizeof(float)});
      return llvm::Error::success();
    };
    return std::vector{x};
  })[0];
}

// For `length` tokens, as [2, head_size / 2]: negated, and as they are.
Tensor InverseFrequencies(Pass& pass, const std::string& detail,
                          int64_t length) {
  const Rope rope = RopeFor(pass.config, length);
  std::vector<float> both;
  for (const float sign : {-1.0F, 1.0F}) {
    for (const float frequency : rope.inverse_frequencies)
      both.push_back(sign * frequency);
  }
  return RopeConstant(pass, detail, {2, pass.config.head_size / 2}, both);
}

// The same for each row's own length, as [batch, 1, 2, head_size / 2].
Tensor FrequenciesOfRows(Pass& pass, const Tensor& lengths) {
  const Config& config = pass.config;
  const int64_t pairs = config.head_size / 2;
  const int64_t limit = *RopeChangesAfter(config);
  const Tensor length = ViewAs(lengths, {pass.recipe.batch, 1, 1, 1});
  const Tensor within = InverseFrequencies(pass, "inv_freq", 1);
  const auto beyond = [&]() -> Pointwise {
    if (config.rope.type == "longrope") {
      return InverseFrequencies(pass, "long_inv_freq", limit + 1);
    }
    // The base grows by stretch^(pairs / (pairs - 1)), and a frequency is the
    // base^(-pair / pairs).
    std::vector<float> powers(pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      powers[pair] = static_cast<float>(-pair) / static_cast<float>(pairs - 1);
    }
    const Pointwise stretch =
        (length - limit) * (config.rope.factor / static_cast<double>(limit)) +
        1;
    return within *
           Pointwise(Function::kPow,
                     {stretch, RopeConstant(pass, "powers", {pairs}, powers)});
  };
  pass.Enter("model.rotary_emb", "rope", "frequencies");
  return pass.Compute("", DType::kF32, {pass.recipe.batch, 1, 2, pairs},
                      Choose(limit < length, beyond(), within));
}

}  // namespace

double AttentionScale(const Config& config) {
  return 1 / std::sqrt(static_cast<double>(config.head_size));
}

std::string LayerName(int64_t layer) {
  return Format("model.layers.{0}", layer);
}

Dims HiddenShape(const Pass& pass) {
  const int64_t parts = pass.tokens.scattered ? pass.mesh.tp.size : 1;
  return {pass.tokens.local / parts * pass.recipe.batch, pass.config.hidden};
}

bool RopeFollowsLength(const Pass& pass) {
  return pass.recipe.seq > RopeChangesAfter(pass.config).value_or(INT64_MAX);
}

Rotation RotationAt(Pass& pass, const Tensor& positions,
                    const std::optional<Tensor>& lengths) {
  const double magnitude = pass.config.rope.magnitude;
  const Tensor frequencies =
      lengths ? FrequenciesOfRows(pass, *lengths)
              : InverseFrequencies(pass, "inv_freq", pass.recipe.seq);
  const size_t halves = frequencies.rank() - 2;
  const Tensor at = Unsqueeze(Unsqueeze(Unsqueeze(positions, 2), 3), 4);
  const auto table = [&](const char* name, Function function,
                         const Tensor& of) {
    pass.Enter("model.rotary_emb", "rope", name);
    const Pointwise unit(function, {at * of});
    return pass.Compute(
        "", pass.recipe.dtype,
        {at.shape[0], at.shape[1], 1, of.shape[halves], of.shape.back()},
        magnitude == 1 ? unit : unit * magnitude);
  };
  return {table("cos", Function::kCos, Slice(frequencies, halves, 1, 1)),
          table("sin", Function::kSin, frequencies)};
}

Tensor Embed(Pass& pass, const Tensor& ids) {
  pass.Enter(kEmbedding, "embedding");
  const Config& config = pass.config;
  const Tensor rows =
      pass.stage.parameters().Get(pass, TableOf(config, kEmbedding));
  const Tensor table =
      Must(Broadcast(Transpose(rows, 0, 1), {ids.shape[0], ids.shape[1],
                                             config.hidden, rows.shape[0]}));
  const Tensor wanted = Unsqueeze(ids, 2);
  const Tensor found =
      pass.mesh.tp.size == 1
          ? pass.Take(table, wanted)
          : pass.TakeOwn(table, wanted,
                         pass.ValueOf(pass.mesh.tp.member, rows.shape[0]),
                         config.vocabulary);
  return SumOverRanks(pass,
                      ViewAs(pass.Cast(found, pass.recipe.dtype),
                             {ids.shape[0] * ids.shape[1], config.hidden}));
}

Tensor DecoderLayer(Pass& pass, int64_t layer, const Tensor& hidden,
                    const Rotation& rotation, const Attend& attend) {
  return Mlp(pass, layer, SelfAttention(pass, layer, hidden, rotation, attend));
}

Tensor AllLogits(Pass& pass, const Tensor& hidden) {
  return LanguageHead(pass, NormOfHidden(pass, "model.norm", hidden));
}

Tensor LogitsOfToken(Pass& pass, const Tensor& hidden, const Tensor& wanted,
                     int64_t limit) {
  pass.Enter("model", "select", "last_token");
  const Tokens& tokens = pass.tokens;
  const Mesh& mesh = pass.mesh;
  const int64_t held = hidden.shape[0] / pass.recipe.batch;
  const Tensor table = Permute(
      ViewAs(hidden, {held, pass.recipe.batch, pass.config.hidden}), {1, 2, 0});
  const Tensor first = pass.Apply(
      Function::kAdd,
      {pass.ValueOf(mesh.cp.member, tokens.spread ? tokens.local : 0),
       pass.ValueOf(mesh.tp.member, tokens.scattered ? held : 0)},
      DType::kI64);
  Tensor x = pass.TakeOwn(table, Unsqueeze(wanted, 1), first, limit);
  if (tokens.scattered) x = pass.AllReduce(x, mesh.tp.communicator);
  if (tokens.spread) x = pass.AllReduce(x, mesh.cp.communicator);
  return LanguageHead(pass, RmsNorm(pass, "model.norm", x));
}

Tensor WithoutPadding(Pass& pass, const Tensor& logits) {
  const int64_t width = logits.shape.back();
  if (width * pass.mesh.tp.size == pass.config.vocabulary) return logits;
  const Tensor column = pass.Count(width);
  const Tensor real =
      pass.Compute(".real", DType::kBool, {width},
                   column + pass.ValueOf(pass.mesh.tp.member, width) <
                       pass.config.vocabulary);
  return pass.Apply(Function::kWhere,
                    {real, logits, -std::numeric_limits<double>::infinity()},
                    logits.dtype);
}

Tensor BestIds(Pass& pass, const Tensor& logits) {
  pass.Enter("lm_head", "argmax", "next_ids");
  const Axis& tp = pass.mesh.tp;
  const Tensor real = WithoutPadding(pass, logits);
  Tensor place = pass.Temporary(DType::kI64, {logits.shape[0]});
  pass.Reduce(Reduction::kArgMax, real, {1}, place);
  if (tp.size == 1) return place;
  const Tensor largest = pass.Temporary(DType::kF32, place.shape);
  pass.Reduce(Reduction::kMax, real, {1}, largest);
  const Tensor beaten = pass.Apply(
      Function::kLt,
      {largest, pass.AllReduce(largest, tp.communicator, Reduction::kMax)},
      DType::kBool);
  const Tensor id = pass.Apply(
      Function::kAdd, {place, pass.ValueOf(tp.member, logits.shape[1])},
      DType::kI64);
  return pass.AllReduce(
      pass.Apply(Function::kWhere, {beaten, pass.config.vocabulary, id},
                 DType::kI64),
      tp.communicator, Reduction::kMin);
}

}  // namespace memplan::hf
