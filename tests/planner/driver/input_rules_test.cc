#include <gmock/gmock.h>

#include "profiler/verify/verify.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// y = -(-x + z)
Graph TwoInputs() {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor z = b.Input("z", {4});
  const Tensor sum = b.New("sum", {4});
  b.Apply(Function::kAdd, {b.Negated("minus", x), z}, sum);
  b.Output(b.Negated("y", sum));
  return b.graph;
}

PlanOptions With(std::vector<InputRule> rules) {
  return {.alignment = 4, .input_rules = std::move(rules)};
}

std::vector<Array> Inputs() {
  return {ToArray({1, 2, 3, 4}, {4}), ToArray({5, 5, 5, 5}, {4})};
}

TEST(InputRulesTest, EachPolicyHasItsOwnArena) {
  using enum InputPolicy;
  const std::pair<std::vector<InputRule>, int64_t> cases[] = {
      {{}, 32},
      {{{"", kPreserve}}, 48},
      {{{"", kExternal}}, 16},
      {{{"x", kOverwrite}, {"", kExternal}}, 16},
      {{{"z", kPreserve}, {"x", kExternal}}, 32}};
  for (const auto& [rules, bytes] : cases) {
    const TestPlan plan(TwoInputs(), With(rules));
    EXPECT_EQ(plan.arena_bytes(), bytes);
    EXPECT_THAT(Verify(plan.plan()), IsEmpty());
    EXPECT_THAT(plan.Measure(Inputs()).findings, IsEmpty());
    EXPECT_THAT(Invoke(*plan.Load(), Inputs())[0], ElementsAre(-4, -3, -2, -1));
  }
}

TEST(InputRulesTest, TheVerifierAndTheProfilerSeeAPreservedInputOverwritten) {
  TestPlan plan(TwoInputs(), With({}));
  ASSERT_TRUE(plan.Edit([](fb::ProgramT& program) {
                    program.entry_points[0]->input_policies = {
                        InputPolicy::kPreserve, InputPolicy::kPreserve};
                  })
                  .ok());
  EXPECT_THAT(Verify(plan.plan()), Contains(HasSubstr("overwrites input")));
  EXPECT_THAT(plan.Measure(Inputs()).findings,
              Contains(HasSubstr("changed input")));
}

TEST(InputRulesTest, ExternalInputsAreReadWhereTheCallerHasThem) {
  const TestPlan plan(TwoInputs(), With({{"", InputPolicy::kExternal}}));
  const std::unique_ptr<Session> session = plan.Load();
  Floats x = {1, 2, 3, 4};
  Floats z = {0, 0, 0, 10};
  const std::span<std::byte> external[] = {
      std::as_writable_bytes(std::span(x)),
      std::as_writable_bytes(std::span(z))};
  Memory memory{.pools = session->pools(), .external = std::span(external, 1)};
  EXPECT_FALSE(session->executor().Bind(memory).ok());
  memory.external = external;
  ASSERT_TRUE(session->executor().Bind(memory).ok());
  ASSERT_TRUE(session->Run().ok());
  EXPECT_THAT(ToFloats(*Must(session->ReadOutputs())[0]),
              ElementsAre(1, 2, 3, -6));
  EXPECT_THAT(x, ElementsAre(1, 2, 3, 4));
}

TEST(InputRulesTest, RefusesAnUnknownNameAndPreservingWhatTheModelChanges) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.entry().inputs[0].operand.access = Access::kUpdate;
  b.Fill(x, 1);
  const Job job{{Normalize(b.graph)}, std::vector<Rank>(1)};
  const auto refusal = [&](const InputRule& rule) {
    return llvm::toString(PlanJob(job, With({rule})).takeError());
  };
  EXPECT_THAT(refusal({"y", InputPolicy::kPreserve}), HasSubstr("are: x"));
  EXPECT_THAT(refusal({"x", InputPolicy::kPreserve}), HasSubstr("changes"));
  EXPECT_EQ(refusal({"", InputPolicy::kPreserve}), "");
  EXPECT_EQ(refusal({"x", InputPolicy::kExternal}), "");
}

}  // namespace
}  // namespace memplan
