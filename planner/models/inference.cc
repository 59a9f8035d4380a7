#include "planner/models/inference.h"

#include <functional>
#include <optional>

#include "planner/models/cache.h"
#include "planner/parallel/sequence.h"

namespace memplan::hf {
namespace {

// `ids` is the first stage's. Gives the last stage its hidden state.
std::optional<Tensor> ThroughStage(Pass& pass, const std::optional<Tensor>& ids,
                                   const Rotation& rotation,
                                   const Attend& attend) {
  const Stage& stage = pass.stage;
  Tensor hidden;
  if (ids) {
    hidden = Embed(pass, *ids);
  } else {
    pass.Enter("pipeline", "receive", "received");
    hidden = pass.Temporary(pass.recipe.dtype, HiddenShape(pass));
    pass.Exchange(pass.mesh.pp.communicator, {}, {{hidden, -1}});
  }
  for (int64_t layer = stage.begin_layer(); layer < stage.end_layer();
       ++layer) {
    hidden = DecoderLayer(pass, layer, hidden, rotation, attend);
  }
  if (stage.is_last()) return hidden;
  pass.Enter("pipeline", "send", "sent");
  pass.Exchange(pass.mesh.pp.communicator, {{hidden, 1}}, {});
  return std::nullopt;
}

// `token_split` is absent for the logits of one token.
void AddLogits(Pass& pass, const Tensor& logits,
               std::optional<fb::SplitKind> token_split) {
  std::vector<fb::Split> splits = {{logits.shape[2], 0,
                                    Index(pass.mesh.tp.member), 2,
                                    fb::SplitKind::kBlock}};
  if (token_split) splits.push_back(pass.TokenSplit(*token_split));
  pass.AddOutput("logits", Transpose(logits, 0, 1),
                 {pass.recipe.batch, token_split ? pass.tokens.count : 1,
                  pass.config.vocabulary},
                 std::move(splits));
}

EntryPoint WriteCached(Stage& stage, bool prefills, Tokens tokens) {
  EntryPoint entry{.name = prefills ? "prefill" : "decode"};
  Pass pass(stage, entry, tokens);
  std::optional<Tensor> ids;
  if (stage.is_first()) ids = pass.AddInput("input_ids", fb::SplitKind::kBlock);
  const Tensor starts = pass.AddInput("positions", std::nullopt);
  const Tensor lengths = pass.AddInput("lengths", std::nullopt);
  std::optional<Tensor> totals;
  if (RopeFollowsLength(pass)) {
    Pointwise total = starts + lengths;
    // transformers turns all of a prompt by the frequencies for its length.
    if (prefills) {
      total = {Function::kMaximum,
               {total, pass.AddInput("prompt_lengths", std::nullopt)}};
    }
    pass.Enter("model", "positions", "row_lengths");
    totals = pass.Compute("", DType::kI64, lengths.shape, total);
  }

  pass.Enter("model", "positions", "positions");
  const Tensor token = pass.Apply(
      Function::kAdd,
      {Unsqueeze(pass.Count(tokens.local), 1),
       pass.ValueOf(pass.mesh.cp.member, tokens.spread ? tokens.local : 0)},
      DType::kI64);
  const Tensor positions =
      pass.Apply(Function::kAdd, {token, starts}, DType::kI64);
  if (ids) {
    const Tensor real =
        pass.Apply(Function::kLt, {token, lengths}, DType::kBool);
    ids = pass.Apply(Function::kWhere, {real, Transpose(*ids, 0, 1), 0},
                     DType::kI64);
  }
  CachedAttention attention(pass, starts, lengths, prefills);
  if (prefills) attention.ClearNewRows();
  const std::optional<Tensor> hidden = ThroughStage(
      pass, ids, RotationAt(pass, positions, totals), std::ref(attention));
  if (!hidden) return entry;

  pass.Enter("model", "select", "last_token");
  const Tensor last = pass.Compute("", DType::kI64, lengths.shape,
                                   {Function::kMaximum, {lengths - 1, 0}});
  const Tensor logits = LogitsOfToken(pass, *hidden, last, tokens.count);
  if (pass.recipe.last_logits || tokens.count == 1) {
    AddLogits(pass, logits, std::nullopt);
  } else {
    AddLogits(pass, AllLogits(pass, *hidden), fb::SplitKind::kBlock);
  }
  pass.AddOutput("next_ids", BestIds(pass, Select(logits, 0, int64_t{0})),
                 lengths.shape, {});
  return entry;
}

}  // namespace

EntryPoint WriteForward(Stage& stage) {
  const Recipe& recipe = stage.model().recipe;
  EntryPoint entry;
  Pass pass(stage, entry, SequenceTokens(recipe));
  std::optional<Tensor> ids;
  if (stage.is_first())
    ids = Transpose(pass.AddInput("input_ids", SequenceSplit(recipe)), 0, 1);
  const std::optional<Tensor> hidden = ThroughStage(
      pass, ids, RotationAt(pass, SequencePositions(pass)), AttendInRing(pass));
  if (!hidden) return entry;
  if (!recipe.last_logits) {
    AddLogits(pass, AllLogits(pass, *hidden), SequenceSplit(recipe));
    return entry;
  }
  pass.Enter("model", "select", "last_token");
  const Tensor last =
      pass.Count(recipe.batch, PlaceInRing(pass, recipe.seq - 1), 0);
  AddLogits(pass,
            LogitsOfToken(pass, *hidden, last, pass.tokens.local * recipe.cp),
            std::nullopt);
  return entry;
}

EntryPoint WritePrefill(Stage& stage) {
  const Recipe& recipe = stage.model().recipe;
  return WriteCached(stage, /*prefills=*/true,
                     DivideTokens(recipe, recipe.prefill_chunk, 1));
}

EntryPoint WriteDecode(Stage& stage) {
  return WriteCached(stage, /*prefills=*/false, {.count = 1, .local = 1});
}

}  // namespace memplan::hf
