// Calls that a server may make of a decode plan, and `generate` does not.

#include <gmock/gmock.h>

#include <array>

#include "planner/import/hf/config.h"
#include "planner/models/decoder.h"
#include "runtime/session/runner.h"
#include "schema/support/error.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

// Its window is 4 and its chunk 3, so its ring has 6 positions. Its weights are
// zeros.
Job WindowedDecoder(const char* cp) {
  const hf::Config config = Must(hf::ReadConfig(R"({
      "model_type": "mistral", "vocab_size": 8, "hidden_size": 4,
      "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2,
      "num_key_value_heads": 1, "sliding_window": 4})"));
  const models::Recipe recipe =
      Must(models::ResolveRecipe(config, {{"mode", "decode"},
                                          {"seq", "32"},
                                          {"prefill-chunk", "3"},
                                          {"lanes", "2"},
                                          {"cp", cp}}));
  Job job = Must(models::BuildDecoder(config, recipe, nullptr, false));
  for (Storage& storage : job.programs[0].storages) {
    if (!storage.shard_contents) continue;
    storage.contents = [bytes = storage.size_bytes()](ByteSink sink) {
      sink(std::string(bytes, '\0'));
      return llvm::Error::success();
    };
  }
  job.programs[0] = Normalize(job.programs[0]);
  return job;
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

}  // namespace
}  // namespace memplan
