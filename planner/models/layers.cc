#include "planner/models/layers.h"

#include <limits>
#include <type_traits>
#include <variant>

#include "planner/models/linear.h"

namespace memplan::models {
namespace {

constexpr const char* kFinalNorm = "model.norm";

// From the hidden state's rows, those of all of this rank's tokens.
Tensor OfAllTokens(DecoderBuilder& build, const Tensor& x) {
  return build.tokens.sequence_parallel
             ? build.AllGather(x, build.mesh.tp.communicator)
             : x;
}

Linear Table(const DecoderSpec& spec, const char* module) {
  return {module, spec.vocabulary, spec.hidden};
}

Linear LanguageHead(const DecoderSpec& spec) {
  return Table(spec, spec.tied_embeddings ? kEmbedding : "lm_head");
}

Linear PositionTable(const DecoderSpec& spec) {
  return {"model.embed_positions", spec.max_positions, spec.hidden};
}

Parameter LayerScalar(int64_t layer) {
  return {.name = LayerName(layer) + ".layer_scalar",
          .shape = {1},
          .is_buffer = true};
}

std::string InLayer(int64_t layer, const char* module) {
  return LayerName(layer) + "." + module;
}

// Calls `visit` with each block that the layer has, and its norms.
template <typename Visit>
void ForEachBlock(const LayerSpec& layer, const Visit& visit) {
  const auto one = [&](const auto& mechanism, const BlockNorms& norms) {
    std::visit(
        [&]<typename Block>(const Block& block) {
          if constexpr (!std::is_same_v<Block, NoBlock>) visit(block, norms);
        },
        mechanism);
  };
  one(layer.mixer, layer.norms.mixer);
  one(layer.feed_forward, layer.norms.feed_forward);
}

Tensor Logits(DecoderBuilder& build, const Tensor& x) {
  const DecoderSpec& spec = build.spec;
  build.Enter("lm_head", "linear");
  Tensor y = Project(build, LanguageHead(spec), x);
  if (spec.logits_multiplier != 1)
    y = build.Apply(Function::kMul, {y, spec.logits_multiplier}, y.dtype);
  if (spec.logits_cap != 0) {
    y = build.Compute(
        "", y.dtype, y.shape,
        Pointwise(Function::kTanh, {y / spec.logits_cap}) * spec.logits_cap);
  }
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
  add(spec.norm.Parameters(kFinalNorm, spec.hidden));
  if (spec.learned_positions) add({PositionTable(spec).weight()});
  if (spec.layer_inputs) add(spec.layer_inputs->Parameters(spec));
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer) {
    ForEachBlock(spec.layers[layer], [&](const auto& block, BlockNorms norms) {
      add(block.Parameters(layer, spec.hidden));
      for (const char* norm : {norms.before, norms.after}) {
        if (norm != nullptr)
          add(spec.norm.Parameters(InLayer(layer, norm), spec.hidden));
      }
    });
    if (spec.layer_scalars) add({LayerScalar(layer)});
  }
  return shapes;
}

Dims HiddenShape(const DecoderBuilder& build) {
  const int64_t parts = build.tokens.sequence_parallel ? build.mesh.tp.size : 1;
  return {build.tokens.local / parts * build.batch, build.spec.hidden};
}

Tensor OwnRows(DecoderBuilder& build, const Linear& table, const Tensor& ids) {
  build.Enter(table.module, "embedding");
  if (const auto packed = LookUpPacked(build, table, ids)) return *packed;
  const Tensor rows = StoredParameter(build, table.weight());
  const Tensor columns =
      BroadcastTo(Transpose(rows, 0, 1),
                  {ids.shape[0], ids.shape[1], table.inputs, rows.shape[0]});
  const Tensor wanted = Unsqueeze(ids, 2);
  const Tensor found =
      build.mesh.tp.size == 1
          ? build.Take(columns, wanted)
          : build.TakeOwn(columns, wanted,
                          build.ValueOf(build.mesh.tp.member, rows.shape[0]),
                          table.outputs);
  return ViewAs(build.Cast(found, build.recipe.dtype),
                {ids.shape[0] * ids.shape[1], table.inputs});
}

Tensor Embed(DecoderBuilder& build, const Tensor& ids) {
  const DecoderSpec& spec = build.spec;
  Tensor y = OwnRows(build, Table(spec, kEmbedding), ids);
  if (spec.embedding_multiplier != 1)
    y = build.Apply(Function::kMul, {y, spec.embedding_multiplier}, y.dtype);
  if (spec.learned_positions) {
    // Padding may lie past the last position.
    const Tensor places =
        build.Compute(".positions", DType::kI64, ids.shape,
                      {Function::kClamp,
                       {build.positions.of_tokens, 0, spec.max_positions - 1}});
    y = build.Apply(Function::kAdd,
                    {y, OwnRows(build, PositionTable(spec), places)}, y.dtype);
  }
  y = SumOverRanks(build, y);
  if (spec.layer_inputs)
    build.layer_inputs = spec.layer_inputs->Make(build, ids, y);
  return y;
}

Tensor DecoderLayer(DecoderBuilder& build, int64_t layer, Tensor hidden) {
  const DecoderSpec& spec = build.spec;
  const auto normed = [&](const char* norm, const Tensor& x) {
    return norm != nullptr ? spec.norm.Build(build, InLayer(layer, norm), x)
                           : x;
  };
  ForEachBlock(spec.layers[layer], [&](const auto& block, BlockNorms norms) {
    const Tensor x = OfAllTokens(build, normed(norms.before, hidden));
    if (norms.after == nullptr && spec.residual_multiplier == 1) {
      hidden = block.Build(build, layer, x, hidden);
      return;
    }
    const Tensor y =
        normed(norms.after, block.Build(build, layer, x, std::nullopt));
    build.Enter(LayerName(layer), "add", "output");
    hidden = spec.residual_multiplier == 1
                 ? build.Apply(Function::kAdd, {hidden, y}, y.dtype)
                 : build.Apply(Function::kMulAdd,
                               {hidden, y, spec.residual_multiplier}, y.dtype);
  });
  if (spec.layer_inputs && build.layer_inputs) {
    const int64_t own = layer - *build.stage.layers().begin();
    hidden = spec.layer_inputs->MixIn(build, layer, hidden,
                                      Select(*build.layer_inputs, 0, own));
  }
  if (!spec.layer_scalars) return hidden;
  build.Enter(LayerName(layer), "mul", "scaled");
  return build.Apply(Function::kMul,
                     {hidden, ParameterToCompute(build, LayerScalar(layer))},
                     hidden.dtype);
}

Tensor AllLogits(DecoderBuilder& build, const Tensor& hidden) {
  return Logits(build, OfAllTokens(build, build.spec.norm.Build(
                                              build, kFinalNorm, hidden)));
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
  return Logits(build, build.spec.norm.Build(build, kFinalNorm, x));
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
