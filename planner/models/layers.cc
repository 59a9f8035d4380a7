#include "planner/models/layers.h"

#include <limits>
#include <variant>

#include "planner/models/linear.h"

namespace memplan::models {
namespace {

constexpr const char* kMixerNorm = ".input_layernorm";
constexpr const char* kFeedForwardNorm = ".post_attention_layernorm";
constexpr const char* kFinalNorm = "model.norm";

// For all of this rank's tokens.
Tensor NormOfHidden(DecoderBuilder& build, const std::string& module,
                    const Tensor& hidden) {
  Tensor y = RmsNorm(build, module, hidden);
  return build.tokens.sequence_parallel
             ? build.AllGather(y, build.mesh.tp.communicator)
             : y;
}

Linear Table(const DecoderSpec& spec, const char* module) {
  return {module, spec.vocabulary, spec.hidden};
}

Linear LanguageHead(const DecoderSpec& spec) {
  return Table(spec, spec.tied_embeddings ? kEmbedding : "lm_head");
}

Tensor Logits(DecoderBuilder& build, const Tensor& x) {
  build.Enter("lm_head", "linear");
  const Tensor y = Project(build, LanguageHead(build.spec), x);
  return ViewAs(y, {y.shape[0] / build.batch, build.batch, y.shape[1]});
}

}  // namespace

std::string LayerName(int64_t layer) {
  return Format("model.layers.{0}", layer);
}

std::map<std::string, Dims> ParameterShapes(const DecoderSpec& spec) {
  std::map<std::string, Dims> shapes;
  const auto add = [&](const std::vector<Parameter>& parameters) {
    for (const Parameter& parameter : parameters)
      shapes[parameter.name] = parameter.shape;
  };
  add(ParametersOf({Table(spec, kEmbedding), LanguageHead(spec)}));
  add({NormWeight(kFinalNorm, spec.hidden)});
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer) {
    const auto add_block = [&](const auto& block) {
      add(block.Parameters(layer, spec.hidden));
    };
    std::visit(add_block, spec.layers[layer].mixer);
    std::visit(add_block, spec.layers[layer].feed_forward);
    for (const char* norm : {kMixerNorm, kFeedForwardNorm})
      add({NormWeight(LayerName(layer) + norm, spec.hidden)});
  }
  return shapes;
}

Tensor RmsNorm(DecoderBuilder& build, const std::string& module,
               const Tensor& x, std::optional<Tensor> y) {
  build.Enter(module, "rms_norm");
  const Tensor weight =
      ParameterToCompute(build, NormWeight(module, x.shape.back()));
  if (!y) y = build.Temporary(x.dtype, x.shape);
  build.Norm(x, *y, {.epsilon = build.spec.norm_epsilon, .weight = weight});
  return *y;
}

Dims HiddenShape(const DecoderBuilder& build) {
  const int64_t parts = build.tokens.sequence_parallel ? build.mesh.tp.size : 1;
  return {build.tokens.local / parts * build.batch, build.spec.hidden};
}

Tensor Embed(DecoderBuilder& build, const Tensor& ids) {
  build.Enter(kEmbedding, "embedding");
  const DecoderSpec& spec = build.spec;
  const Tensor rows = StoredParameter(build, Table(spec, kEmbedding).weight());
  const Tensor table =
      BroadcastTo(Transpose(rows, 0, 1),
                  {ids.shape[0], ids.shape[1], spec.hidden, rows.shape[0]});
  const Tensor wanted = Unsqueeze(ids, 2);
  const Tensor found =
      build.mesh.tp.size == 1
          ? build.Take(table, wanted)
          : build.TakeOwn(table, wanted,
                          build.ValueOf(build.mesh.tp.member, rows.shape[0]),
                          spec.vocabulary);
  return SumOverRanks(build,
                      ViewAs(build.Cast(found, build.recipe.dtype),
                             {ids.shape[0] * ids.shape[1], spec.hidden}));
}

Tensor DecoderLayer(DecoderBuilder& build, int64_t layer, Tensor hidden) {
  const auto add = [&](const char* norm, const auto& mechanism) {
    const Tensor x = NormOfHidden(build, LayerName(layer) + norm, hidden);
    hidden = std::visit(
        [&](const auto& block) { return block.Build(build, layer, x, hidden); },
        mechanism);
  };
  add(kMixerNorm, build.spec.layers[layer].mixer);
  add(kFeedForwardNorm, build.spec.layers[layer].feed_forward);
  return hidden;
}

Tensor AllLogits(DecoderBuilder& build, const Tensor& hidden) {
  return Logits(build, NormOfHidden(build, kFinalNorm, hidden));
}

Tensor LogitsOfToken(DecoderBuilder& build, const Tensor& hidden,
                     const Tensor& wanted, int64_t limit) {
  build.Enter("model", "select", "last_token");
  const Tokens& tokens = build.tokens;
  const Mesh& mesh = build.mesh;
  const int64_t held = hidden.shape[0] / build.batch;
  const Tensor table = Permute(
      ViewAs(hidden, {held, build.batch, build.spec.hidden}), {1, 2, 0});
  const Tensor first = build.Apply(
      Function::kAdd,
      {build.ValueOf(mesh.cp.member,
                     tokens.context_parallel ? tokens.local : 0),
       build.ValueOf(mesh.tp.member, tokens.sequence_parallel ? held : 0)},
      DType::kI64);
  Tensor x = build.TakeOwn(table, Unsqueeze(wanted, 1), first, limit);
  if (tokens.sequence_parallel) x = build.AllReduce(x, mesh.tp.communicator);
  if (tokens.context_parallel) x = build.AllReduce(x, mesh.cp.communicator);
  return Logits(build, RmsNorm(build, kFinalNorm, x));
}

Tensor WithoutPadding(DecoderBuilder& build, const Tensor& logits) {
  const int64_t width = logits.shape.back();
  if (width * build.mesh.tp.size == build.spec.vocabulary) return logits;
  const Tensor column = build.Count(width);
  const Tensor real =
      build.Compute(".real", DType::kBool, {width},
                    column + build.ValueOf(build.mesh.tp.member, width) <
                        build.spec.vocabulary);
  return build.Apply(Function::kWhere,
                     {real, logits, -std::numeric_limits<double>::infinity()},
                     logits.dtype);
}

Tensor ArgmaxIds(DecoderBuilder& build, const Tensor& logits) {
  build.Enter("lm_head", "argmax", "next_ids");
  const ProcessGroup& tp = build.mesh.tp;
  const Tensor real = WithoutPadding(build, logits);
  Tensor place = build.Temporary(DType::kI64, {logits.shape[0]});
  build.Reduce(Reduction::kArgMax, real, {1}, place);
  if (tp.size == 1) return place;
  const Tensor largest = build.Temporary(DType::kF32, place.shape);
  build.Reduce(Reduction::kMax, real, {1}, largest);
  const Tensor beaten = build.Apply(
      Function::kLt,
      {largest, build.AllReduce(largest, tp.communicator, Reduction::kMax)},
      DType::kBool);
  const Tensor id = build.Apply(
      Function::kAdd, {place, build.ValueOf(tp.member, logits.shape[1])},
      DType::kI64);
  return build.AllReduce(
      build.Apply(Function::kWhere, {beaten, build.spec.vocabulary, id},
                  DType::kI64),
      tp.communicator, Reduction::kMin);
}

}  // namespace memplan::models
