#include "planner/import/hf/layers.h"

#include <cmath>
#include <limits>
#include <utility>

#include "planner/import/hf/quantized.h"

namespace memplan::hf {
namespace {

Tensor ParameterToCompute(Pass& pass, const Parameter& parameter) {
  const Tensor stored = pass.stage.parameters().Get(pass, parameter);
  pass.set_role(BufferRole::kParameter);
  Tensor cast = Cast(pass, stored, pass.recipe.dtype);
  pass.set_role(BufferRole::kActivation);
  return cast;
}

Tensor Project(Pass& pass, const std::string& module, const Parameter& weight,
               const Tensor& x, const std::optional<Tensor>& bias) {
  const Dims shape = weight.LocalShape(pass.mesh);
  Tensor y = pass.Temporary(x.dtype, {x.shape[0], shape[0]});
  const Operand added =
      bias ? Read(Must(Broadcast(*bias, y.shape))) : Operand();
  const std::optional<Quantization>& method = pass.recipe.quantization;
  if (!method || module == kEmbedding || method->Skips(module)) {
    const Tensor matrix = ParameterToCompute(pass, weight);
    pass.Emit(Op::kMatmul, {},
              {Read(x), Read(Transpose(matrix, 0, 1)), added, Write(y)});
    return y;
  }
  std::vector<Operand> operands = {Read(x), added};
  for (const Tensor& part : pass.stage.Shared(weight.name, [&] {
         return AddQuantized(pass, weight.name, *method, shape,
                             BufferRole::kParameter, Space::kWeight);
       })) {
    operands.push_back(Read(part));
  }
  operands.push_back(Write(y));
  pass.Emit(Op::kOpaque, QuantizedKernel(*method, "matmul"),
            std::move(operands));
  return y;
}

// Sums the ranks' partial results into the hidden state's shape.
Tensor SumOverRanks(Pass& pass, const Tensor& x) {
  const uint32_t group = pass.mesh.tp.communicator;
  return pass.tokens.scattered ? pass.ReduceScatter(x, group)
                               : pass.AllReduce(x, group);
}

// Each rank computes some of the `features`.
Tensor ColumnParallel(Pass& pass, const std::string& module, const Tensor& x,
                      int64_t features, bool biased, Cut cut = Cut::kRows) {
  pass.Enter(module, "linear");
  std::optional<Tensor> bias;
  if (biased)
    bias = ParameterToCompute(pass, {module + ".bias", {features}, cut});
  return Project(pass, module,
                 {module + ".weight", {features, pass.config.hidden}, cut}, x,
                 bias);
}

// Each rank has some of the `features` of `x`.
Tensor RowParallel(Pass& pass, const std::string& module, const Tensor& x,
                   int64_t features, bool biased) {
  pass.Enter(module, "linear");
  const Parameter weight{
      module + ".weight", {pass.config.hidden, features}, Cut::kColumns};
  Tensor y = SumOverRanks(pass, Project(pass, module, weight, x, std::nullopt));
  if (!biased) return y;
  const Tensor bias =
      ParameterToCompute(pass, {module + ".bias", {pass.config.hidden}});
  return pass.Apply(Function::kAdd, {y, bias}, y.dtype);
}

Tensor RmsNorm(Pass& pass, const std::string& module, const Tensor& x) {
  pass.Enter(module, "rms_norm");
  const Tensor weight =
      ParameterToCompute(pass, {module + ".weight", {x.shape.back()}});
  Tensor y = pass.Temporary(x.dtype, x.shape);
  pass.Emit(
      Op::kNorm, {.epsilon = pass.config.norm_epsilon},
      {Read(x), Read(Must(Broadcast(weight, x.shape))), {}, Write(y), {}, {}});
  return y;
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
  const Tensor turned =
      pass.Apply(Function::kMul, {Reverse(halves, 3), rotation.sines}, x.dtype);
  return ViewAs(pass.Apply(Function::kMulAdd,
                           {turned, halves, rotation.cosines}, x.dtype),
                x.shape);
}

Tensor SelfAttention(Pass& pass, int64_t layer, const Tensor& x,
                     const Rotation& rotation, const Attend& attend) {
  const Config& config = pass.config;
  const std::string module = LayerName(layer) + ".self_attn";
  const auto heads_of = [&](char which, int64_t heads, Cut cut) {
    const std::string prefix = module + "." + which;
    Tensor y = ColumnParallel(pass, prefix + "_proj", x,
                              heads * config.head_size, config.qkv_bias, cut);
    y = ViewAs(y, {pass.tokens.local, pass.recipe.batch,
                   y.shape[1] / config.head_size, config.head_size});
    if (which == 'v') return y;
    if (config.head_norms) y = RmsNorm(pass, prefix + "_norm", y);
    return Rotate(pass, prefix + "_proj", y, rotation);
  };
  const Tensor q = heads_of('q', config.heads, Cut::kRows);
  const Tensor k = heads_of('k', config.kv_heads, Cut::kKvRows);
  const Tensor v = heads_of('v', config.kv_heads, Cut::kKvRows);
  pass.Enter(module, "attention");
  const Tensor y = attend(layer, q, k, v);
  return RowParallel(pass, module + ".o_proj",
                     ViewAs(y, {x.shape[0], q.shape[2] * q.shape[3]}),
                     config.heads * config.head_size, config.output_bias);
}

Tensor Mlp(Pass& pass, const std::string& module, const Tensor& x) {
  const Config& config = pass.config;
  const Tensor gate = ColumnParallel(pass, module + ".gate_proj", x,
                                     config.intermediate, config.mlp_bias);
  pass.Enter(module + ".act_fn", "activation");
  const Tensor opened = pass.Apply(config.activation, {gate}, x.dtype);
  const Tensor up = ColumnParallel(pass, module + ".up_proj", x,
                                   config.intermediate, config.mlp_bias);
  pass.Enter(module, "mul", "gated");
  const Tensor gated = pass.Apply(Function::kMul, {opened, up}, x.dtype);
  return RowParallel(pass, module + ".down_proj", gated, config.intermediate,
                     config.mlp_bias);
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

Tensor InverseFrequencies(Pass& pass, const Rope& rope) {
  const std::string name = "model.rotary_emb.inv_freq";
  return pass.stage.Shared(name, [&] {
    std::vector<float> both;
    for (const float sign : {-1.0F, 1.0F}) {
      for (const float frequency : rope.inverse_frequencies)
        both.push_back(sign * frequency);
    }
    const Tensor x = pass.New(name, DType::kF32, {2, pass.config.head_size / 2},
                              BufferRole::kParameter, Space::kWeight);
    pass.graph().storages.back().contents = [both](ByteSink sink) {
      sink({reinterpret_cast<const char*>(both.data()),
            both.size() * sizeof(float)});
      return llvm::Error::success();
    };
    return std::vector{x};
  })[0];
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

Rotation RotationAt(Pass& pass, const Tensor& positions) {
  const Rope rope = RopeFor(pass.config, pass.recipe.seq);
  const Tensor frequencies = InverseFrequencies(pass, rope);
  const Tensor at = Unsqueeze(Unsqueeze(Unsqueeze(positions, 2), 3), 4);
  const auto table = [&](const char* name, Function function,
                         const Tensor& of) {
    pass.Enter("model.rotary_emb", "rope", name);
    const Pointwise unit(function, {at * of});
    return pass.Compute("", pass.recipe.dtype,
                        {at.shape[0], at.shape[1], 1, of.shape[0], of.shape[1]},
                        rope.magnitude == 1 ? unit : unit * rope.magnitude);
  };
  return {table("cos", Function::kCos, Slice(frequencies, 0, 1, 1)),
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
                      ViewAs(Cast(pass, found, pass.recipe.dtype),
                             {ids.shape[0] * ids.shape[1], config.hidden}));
}

Tensor DecoderLayer(Pass& pass, int64_t layer, const Tensor& hidden,
                    const Rotation& rotation, const Attend& attend) {
  const std::string module = LayerName(layer);
  const auto add = [&](const char* name, const Tensor& x,
                       const Tensor& change) {
    pass.Enter(module, "add", name);
    return pass.Apply(Function::kAdd, {x, change}, x.dtype);
  };
  Tensor x = NormOfHidden(pass, module + ".input_layernorm", hidden);
  const Tensor attended =
      add("attended", hidden, SelfAttention(pass, layer, x, rotation, attend));
  x = NormOfHidden(pass, module + ".post_attention_layernorm", attended);
  return add("output", attended, Mlp(pass, module + ".mlp", x));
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
  Reduce(pass, Reduction::kArgMax, real, {1}, place);
  if (tp.size == 1) return place;
  const Tensor largest = pass.Temporary(DType::kF32, place.shape);
  Reduce(pass, Reduction::kMax, real, {1}, largest);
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
