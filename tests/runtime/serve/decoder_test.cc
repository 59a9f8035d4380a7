// Calls that a server may make of a decode plan, and `generate` does not.

#include "planner/models/decoder.h"

#include <gmock/gmock.h>

#include <array>
#include <random>

#include "planner/import/hf/config.h"
#include "runtime/serve/decoder.h"
#include "schema/support/error.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

// With random weights, and `keys` in its config.
Job RandomDecoder(const std::string& keys, models::Settings settings) {
  const hf::Config config = Must(hf::ReadConfig(R"({
      "vocab_size": 8, "hidden_size": 4, "intermediate_size": 4,
      "num_attention_heads": 2, "num_key_value_heads": 1, )" +
                                                keys + "}"));
  settings["mode"] = "decode";
  const models::Recipe recipe = Must(models::ResolveRecipe(config, settings));
  Job job = Must(models::BuildDecoder(config, recipe, nullptr, false));
  std::mt19937 random(1);
  for (Storage& storage : job.programs[0].storages) {
    if (!storage.shard_contents) continue;
    Floats values(ElementCount(storage.shape));
    for (float& value : values)
      value = static_cast<float>(random() % 201) / 100 - 1;
    storage.contents = [array = ToArray(values, storage.shape)](ByteSink sink) {
      sink(array.text());
      return llvm::Error::success();
    };
    storage.shard_contents = [contents = storage.contents](uint32_t,
                                                           ByteSink sink) {
      return contents(sink);
    };
  }
  job.settings = recipe.resolved;
  job.programs[0] = Normalize(job.programs[0]);
  return job;
}

// A `window` of "null" is none.
Job TinyDecoder(const std::string& window, models::Settings settings) {
  return RandomDecoder(
      R"("model_type": "mistral", "num_hidden_layers": 1, "sliding_window": )" +
          window,
      std::move(settings));
}

// Its window is 4 and its chunk 3, so its ring has 6 positions.
Job WindowedDecoder(const char* cp) {
  return TinyDecoder(
      "4", {{"seq", "32"}, {"prefill-chunk", "3"}, {"lanes", "2"}, {"cp", cp}});
}

struct DecodedToken {
  int64_t position = 0;
  int64_t length = 1;
  int64_t lane = 0;
};

// Decodes positions 0 to 9 in lane 0, and then `more`. Gives the error.
std::string AfterTenTokens(const std::vector<DecodedToken>& more,
                           const char* cp = "1") {
  const TestPlan plan(WindowedDecoder(cp), {});
  const Interface decode = Must(DescribeEntryPoint(plan.plan(), "decode"));
  std::vector<DecodedToken> tokens(10);
  for (int64_t i = 0; i < 10; ++i) tokens[i].position = i;
  tokens.insert(tokens.end(), more.begin(), more.end());
  LocalRanks ranks =
      Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
  Engine engine = Must(Engine::Load(plan.plan(), plan.Complete({}), ranks));
  for (const DecodedToken& token : tokens) {
    const std::vector<Array> inputs = {
        ZerosFor(decode.inputs[0]),
        ArrayOf(DType::kI64, {1}, std::array{token.position}),
        ArrayOf(DType::kI64, {1}, std::array{token.length})};
    auto outputs = engine.Call(decode, inputs, token.lane);
    if (!outputs) return llvm::toString(outputs.takeError());
  }
  return "";
}

TEST(CachePositionsTest, GoingBackWithinTheRingIsAllowed) {
  // The ring holds 4 to 9, and position 7 sees 4 to 7.
  EXPECT_EQ(AfterTenTokens({{7}, {8}, {9}, {10}}), "");
}

TEST(CachePositionsTest, GoingBackToLostKeysFails) {
  const auto is_lost = testing::HasSubstr("keys_lost_behind_sliding_window");
  EXPECT_THAT(AfterTenTokens({{6}}), is_lost);
  EXPECT_THAT(AfterTenTokens({{1}}), is_lost);
  EXPECT_THAT(AfterTenTokens({{7}, {6}}), is_lost);
  EXPECT_THAT(AfterTenTokens({{6}}, /*cp=*/"2"), is_lost);
}

TEST(CachePositionsTest, NewRequestsIdleRowsAndOtherLanesLoseNothing) {
  EXPECT_EQ(AfterTenTokens({{0}, {1}, {2}}), "");
  EXPECT_EQ(AfterTenTokens({{.position = 2, .length = 0}, {10}}), "");
  EXPECT_EQ(AfterTenTokens({{.position = 1, .lane = 1}}), "");
}

// A prefill of the two rows of a plan whose chunk is 24.
std::vector<Array> TwoRows(std::array<int64_t, 2> positions,
                           std::array<int64_t, 2> lengths) {
  std::vector<int64_t> ids(48);
  std::mt19937 random(positions[0] + lengths[1]);
  for (int64_t& id : ids) id = static_cast<int64_t>(random() % 8);
  return {ArrayOf(DType::kI64, {2, 24}, ids),
          ArrayOf(DType::kI64, {2}, positions),
          ArrayOf(DType::kI64, {2}, lengths)};
}

TEST(DecoderTest, PiecesGiveWhatPrefillGives) {
  const TestPlan plan(
      TinyDecoder("null",
                  {{"seq", "64"}, {"prefill-chunk", "24"}, {"batch", "2"}}),
      {});
  LocalRanks ranks =
      Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
  Engine plain = Must(Engine::Load(plan.plan(), plan.Complete({}), ranks));
  Engine engine = Must(Engine::Load(plan.plan(), plan.Complete({}), ranks));
  Decoder decoder(Must(DecodePlan::Of(plan.plan())), engine);
  const Interface& prefill = decoder.plan().prefill.interface;
  ASSERT_TRUE(decoder.Serves(prefill));
  for (const auto& inputs :
       {TwoRows({0, 0}, {24, 3}), TwoRows({24, 3}, {9, 20}),
        TwoRows({0, 23}, {2, 8})}) {
    const Outputs wanted = Must(plain.Call(prefill, inputs));
    const Outputs got = Must(decoder.Call(prefill, inputs, 0));
    EXPECT_THAT(ToFloats(*got[0]), testing::Pointwise(testing::FloatNear(1e-4F),
                                                      ToFloats(*wanted[0])));
    EXPECT_EQ(got[1], wanted[1]);
  }
}

TEST(DecoderTest, ANewRequestClearsWhatItsRowHasHadAndLittleMore) {
  const TestPlan plan(
      TinyDecoder("null",
                  {{"seq", "601"}, {"prefill-chunk", "24"}, {"batch", "2"}}),
      {});
  LocalRanks ranks =
      Must(LocalRanks::Open(plan.plan(), {.device = &CpuDevice()}));
  Engine engine = Must(Engine::Load(plan.plan(), plan.Complete({}), ranks));
  Decoder decoder(Must(DecodePlan::Of(plan.plan())), engine);
  const std::span<std::byte> state = engine.session().state();
  // A slot has two floats in each of two caches. The blocks start every 200.
  constexpr int64_t kSlotBytes = 16;
  for (const auto& [filled, cleared] :
       {std::pair{1, 201}, {200, 201}, {201, 401}, {601, 601}}) {
    std::ranges::fill(state, std::byte{1});
    decoder.AssumeFilled(filled);
    Must(decoder.Call(decoder.plan().prefill.interface, TwoRows({0, 0}, {0, 1}),
                      0));
    // The new token takes one slot.
    EXPECT_THAT(std::ranges::count(state, std::byte{0}) / kSlotBytes,
                cleared - 1);
  }
}

constexpr const char* kMamba = R"(
    "model_type": "nemotron_h", "hybrid_override_pattern": "M",
    "mamba_num_heads": 2, "mamba_head_dim": 2, "n_groups": 1,
    "ssm_state_size": 3)";
constexpr const char* kDeltaNet = R"(
    "model_type": "qwen3_5_text", "num_hidden_layers": 1,
    "linear_num_value_heads": 2, "linear_value_head_dim": 2,
    "linear_num_key_heads": 1, "linear_key_head_dim": 3)";

class RecurrentStateTest : public testing::TestWithParam<const char*> {
 protected:
  // Calls `prefill` itself, and gives the last row's logits.
  llvm::Expected<Floats> Prefill(std::array<int64_t, 2> positions,
                                 std::array<int64_t, 2> lengths) {
    MEMPLAN_ASSIGN_OR_RETURN(
        const Outputs outputs,
        engine_.Call(prefill_, TwoRows(positions, lengths)));
    const Floats all = ToFloats(*outputs[0]);
    return Floats(all.begin() + 8, all.end());
  }

  const TestPlan plan_{
      RandomDecoder(GetParam(),
                    {{"seq", "64"}, {"prefill-chunk", "24"}, {"batch", "2"}}),
      {}};
  const Interface prefill_ = Must(DescribeEntryPoint(plan_.plan(), "prefill"));
  LocalRanks ranks_ =
      Must(LocalRanks::Open(plan_.plan(), {.device = &CpuDevice()}));
  Engine engine_ = Must(Engine::Load(plan_.plan(), plan_.Complete({}), ranks_));
};

TEST_P(RecurrentStateTest, GoingBackFails) {
  Must(Prefill({0, 0}, {3, 5}));
  EXPECT_THAT(llvm::toString(Prefill({3, 4}, {1, 1}).takeError()),
              testing::HasSubstr("cannot go back or skip"));
}

TEST_P(RecurrentStateTest, SkippingFails) {
  Must(Prefill({0, 0}, {3, 5}));
  EXPECT_THAT(llvm::toString(Prefill({3, 6}, {1, 1}).takeError()),
              testing::HasSubstr("cannot go back or skip"));
}

TEST_P(RecurrentStateTest, AnIdleRowKeepsItsStateWhateverItsPosition) {
  Must(Prefill({0, 0}, {3, 5}));
  const Floats wanted = Must(Prefill({0, 5}, {0, 2}));

  Must(Prefill({0, 0}, {3, 5}));
  Must(Prefill({3, 0}, {4, 0}));
  Must(Prefill({7, 40}, {1, 0}));

  EXPECT_EQ(Must(Prefill({0, 5}, {0, 2})), wanted);
}

TEST_P(RecurrentStateTest, ANewRequestForgetsEvenNan) {
  const Floats wanted = Must(Prefill({0, 0}, {0, 2}));
  std::ranges::fill(engine_.session().state(), std::byte{0xff});
  EXPECT_EQ(Must(Prefill({0, 0}, {0, 2})), wanted);
}

TEST_P(RecurrentStateTest, PiecesGiveWhatPrefillGives) {
  Must(Prefill({0, 0}, {24, 19}));
  const Floats wanted = Must(Prefill({0, 19}, {2, 1}));

  Decoder decoder(Must(DecodePlan::Of(plan_.plan())), engine_);
  Must(decoder.Call(prefill_, TwoRows({0, 0}, {24, 19}), 0));

  EXPECT_THAT(Must(Prefill({0, 19}, {2, 1})),
              testing::Pointwise(testing::FloatNear(1e-4F), wanted));
}

INSTANTIATE_TEST_SUITE_P(, RecurrentStateTest,
                         testing::Values(kMamba, kDeltaNet),
                         [](const auto& test) {
                           return test.index == 0 ? "mamba" : "delta_net";
                         });

}  // namespace
}  // namespace memplan
