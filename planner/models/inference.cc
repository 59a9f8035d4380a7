// The entry points of --mode forward and --mode decode.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/models/layers.h"
#include "schema/decoder_ports.h"

namespace memplan::models {
namespace {

// `ids` is the first stage's. Gives the last stage its hidden state.
std::optional<Tensor> ThroughStage(DecoderBuilder& build,
                                   const std::optional<Tensor>& ids) {
  const Stage& stage = build.stage;
  Tensor hidden;
  if (ids) {
    hidden = Embed(build, *ids);
  } else {
    build.Enter("pipeline", "receive", "received");
    hidden = build.Temporary(build.recipe.dtype, HiddenShape(build));
    std::vector<NodeWriter::Message> received = {{hidden, -1}};
    if (const auto& inputs = build.spec.layer_inputs) {
      const int64_t left =
          std::ssize(build.spec.layers) - *stage.layers().begin();
      build.layer_inputs =
          build.Temporary(hidden.dtype, {left, hidden.shape[0], inputs->width});
      received.push_back({*build.layer_inputs, -1});
    }
    build.Exchange(build.mesh.pp.communicator, {}, received);
  }
  for (const int64_t layer : stage.layers()) {
    hidden = DecoderLayer(build, layer, hidden);
  }
  if (stage.is_last()) return hidden;
  build.Enter("pipeline", "send", "sent");
  std::vector<NodeWriter::Message> sent = {{hidden, 1}};
  if (const auto& inputs = build.layer_inputs) {
    const int64_t used = build.recipe.stage_layers[stage.index];
    sent.push_back({Slice(*inputs, 0, used, inputs->shape[0] - used), 1});
  }
  build.Exchange(build.mesh.pp.communicator, sent, {});
  return std::nullopt;
}

// `token_split` is absent for the logits of one token.
void AddLogits(DecoderBuilder& build, const Tensor& logits,
               std::optional<fb::SplitKind> token_split) {
  std::vector<fb::Split> splits = {{logits.shape[2], 0,
                                    Index(build.mesh.tp.member), 2,
                                    fb::SplitKind::kBlock}};
  if (token_split) splits.push_back(build.TokenSplit(*token_split));
  build.AddOutput(decoder_ports::kLogits, Transpose(logits, 0, 1),
                  {build.batch, token_split ? build.tokens.count : 1,
                   build.spec.vocabulary},
                  std::move(splits));
}

enum class CachedCall : uint8_t { kPrefill, kDecode, kPiece };

EntryPoint WriteCached(Stage& stage, CachedCall call, std::string name,
                       int64_t width) {
  const Recipe& recipe = stage.model->recipe;
  const bool prefills = call != CachedCall::kDecode;
  const Tokens tokens = prefills ? DivideTokens(stage.model->mesh, width, 1)
                                 : Tokens{.count = 1, .local = 1};
  EntryPoint entry{.name = std::move(name)};
  DecoderBuilder build(
      stage, entry, tokens,
      call == CachedCall::kPiece ? RowChoice::kOne : RowChoice::kAll);
  std::optional<Tensor> ids;
  if (stage.is_first())
    ids = build.AddInput(decoder_ports::kInputIds, fb::SplitKind::kBlock);
  const Tensor starts = build.AddInput(decoder_ports::kPositions, std::nullopt);
  const Tensor lengths = build.AddInput(decoder_ports::kLengths, std::nullopt);
  std::optional<Tensor> totals;
  if (llvm::any_of(build.spec.ropes, [&](const Rope& rope) {
        return recipe.seq > rope.StaticUpTo();
      })) {
    Pointwise total = starts + lengths;
    // transformers rotates all of a prompt by the frequencies for its length.
    if (prefills) {
      total = {
          Function::kMaximum,
          {total, build.AddInput(decoder_ports::kPromptLengths, std::nullopt)}};
    }
    build.Enter("model", "positions", "row_lengths");
    totals = build.Compute("", DType::kI64, lengths.shape, total);
  }

  build.Enter("model", "positions", "positions");
  const Tensor token =
      build.Apply(Function::kAdd,
                  {Unsqueeze(build.Count(tokens.local), 1),
                   build.ValueOf(build.mesh.cp.member,
                                 tokens.context_parallel ? tokens.local : 0)},
                  DType::kI64);
  const Tensor positions =
      build.Apply(Function::kAdd, {token, starts}, DType::kI64);
  if (ids) {
    const Tensor real =
        build.Apply(Function::kLt, {token, lengths}, DType::kBool);
    ids = build.Apply(Function::kWhere, {real, Transpose(*ids, 0, 1), 0},
                      DType::kI64);
  }
  CacheAccess caches(build, FollowRows(build, starts, lengths), lengths,
                     prefills);
  if (call == CachedCall::kPrefill) caches.ClearNewRows();
  build.caches = &caches;
  build.positions = PositionsAt(build, positions, totals);
  const std::optional<Tensor> hidden = ThroughStage(build, ids);
  if (!hidden) return entry;

  build.Enter("model", "select", "last_token");
  const Tensor last = build.Compute("", DType::kI64, lengths.shape,
                                    {Function::kMaximum, {lengths - 1, 0}});
  const Tensor logits = LogitsOfToken(build, *hidden, last, tokens.count);
  if (recipe.last_logits || tokens.count == 1 || call == CachedCall::kPiece) {
    AddLogits(build, logits, std::nullopt);
  } else {
    AddLogits(build, AllLogits(build, *hidden), fb::SplitKind::kBlock);
  }
  build.AddOutput(decoder_ports::kNextIds,
                  ArgmaxIds(build, Select(logits, 0, int64_t{0})),
                  lengths.shape, {});
  return entry;
}

// Each costs as many steps as prefill does, so there are few.
std::vector<int64_t> PieceWidths(const Recipe& recipe) {
  constexpr int64_t kRatio = 8;
  std::vector<int64_t> widths;
  for (int64_t width = kRatio; 2 * width <= recipe.prefill_chunk;
       width *= kRatio)
    widths.push_back(width);
  if (recipe.batch > 1) widths.push_back(recipe.prefill_chunk);
  return widths;
}

EntryPoint WriteClear(Stage& stage) {
  EntryPoint entry{.name = decoder_ports::kClear};
  DecoderBuilder build(stage, entry, {}, RowChoice::kOne);
  ClearPositions(build, build.AddInput(decoder_ports::kLengths, std::nullopt));
  return entry;
}

EntryPoint WriteForward(Stage& stage) {
  const Recipe& recipe = stage.model->recipe;
  EntryPoint entry{.name = decoder_ports::kForward};
  DecoderBuilder build(stage, entry,
                       SequenceTokens(stage.model->mesh, recipe.seq));
  std::optional<Tensor> ids;
  if (stage.is_first())
    ids = Transpose(
        build.AddInput(decoder_ports::kInputIds, build.SequenceSplit()), 0, 1);
  build.positions = PositionsAt(build, build.SequencePositions());
  const std::optional<Tensor> hidden = ThroughStage(build, ids);
  if (!hidden) return entry;
  if (!recipe.last_logits) {
    AddLogits(build, AllLogits(build, *hidden), build.SequenceSplit());
    return entry;
  }
  build.Enter("model", "select", "last_token");
  const Tensor last =
      build.Count(recipe.batch, build.PlaceInRing(recipe.seq - 1), 0);
  AddLogits(build,
            LogitsOfToken(build, *hidden, last, build.tokens.local * recipe.cp),
            std::nullopt);
  return entry;
}

}  // namespace

void WriteInference(Stage& stage) {
  const Recipe& recipe = stage.model->recipe;
  Graph& graph = stage.graph;
  if (recipe.mode == Mode::kForward)
    return graph.entry_points.push_back(WriteForward(stage));
  const auto scalar = [&](const char* name, int64_t count) {
    return graph.AddVariable({name, VariableKind::kCallScalar, count});
  };
  stage.lane = scalar(decoder_ports::kLane, recipe.lanes);
  stage.row = scalar(decoder_ports::kRow, recipe.batch);
  stage.cleared = scalar(decoder_ports::kCleared, 2);
  const DecoderSpec& spec = stage.model->spec;
  if (spec.refills_long_rows && spec.ropes[0].StaticUpTo() < recipe.seq)
    scalar(decoder_ports::kRefillAfter, spec.ropes[0].StaticUpTo());
  std::vector<EntryPoint>& entries = graph.entry_points;
  entries.push_back(WriteCached(stage, CachedCall::kPrefill,
                                decoder_ports::kPrefill, recipe.prefill_chunk));
  entries.push_back(
      WriteCached(stage, CachedCall::kDecode, decoder_ports::kDecode, 1));
  // The others only save time, and these graphs do not run.
  if (recipe.quantization || recipe.kv_quantization || recipe.balanced_routing)
    return;
  for (const int64_t width : PieceWidths(recipe)) {
    entries.push_back(WriteCached(
        stage, CachedCall::kPiece,
        decoder_ports::kPiecePrefix + std::to_string(width), width));
  }
  entries.push_back(WriteClear(stage));
}

}  // namespace memplan::models
