#include "profiler/verify/verify.h"

#include <gmock/gmock.h>

#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

// What a careless in-place pass would do: `result` takes over the storage of
// `base`, from the version that it has at that point.
TestPlan RunInPlace(const TestGraph& b, const Tensor& result,
                    const Tensor& base) {
  Graph graph = Normalize(b.graph);
  const auto merge = [&](Operand& operand) {
    if (operand.tensor.storage != result.storage) return;
    operand.tensor.storage = base.storage;
    ++operand.version;
  };
  for (Node& node : graph.entry_points[0].nodes) {
    std::ranges::for_each(node.operands, merge);
  }
  for (Port& output : graph.entry_points[0].outputs) merge(output.operand);
  return {Job{{graph}, std::vector<Rank>(1)}, {.as_given = true}};
}

TEST(VerifyTest, InPlaceOverADeadValueIsValid) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.Negated("y", x);
  b.Output(y);
  EXPECT_THAT(Verify(RunInPlace(b, y, x).plan()), IsEmpty());
}

TEST(VerifyTest, InPlaceOverALiveValueNamesBothSteps) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.Negated("y", x);
  b.Output(b.Negated("z", x));
  EXPECT_THAT(
      Verify(RunInPlace(b, y, x).plan()),
      Contains(AllOf(HasSubstr("step 1"), HasSubstr("'x'"),
                     HasSubstr("step 0 (elementwise) has overwritten"))));
}

TEST(VerifyTest, InPlaceOverAnOutputIsCaught) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.Output(x);
  const Tensor y = b.Negated("y", x);
  EXPECT_THAT(Verify(RunInPlace(b, y, x).plan()),
              Contains(HasSubstr("output 'x' needs")));
}

TEST(VerifyTest, InPlaceOverItsOwnTransposeIsCaught) {
  TestGraph b;
  const Tensor x = b.Input("x", {4, 4});
  const Tensor y = b.New("y", {4, 4});
  b.Apply(Function::kAdd, {x, Transpose(x, 0, 1)}, y);
  EXPECT_THAT(Verify(RunInPlace(b, y, x).plan()),
              Contains(HasSubstr("overwrites its operand 1")));
}

TEST(VerifyTest, AMatmulMayNotRunInPlace) {
  TestGraph b;
  const Tensor x = b.Input("x", {4, 4});
  const Tensor y = b.New("y", {4, 4});
  b.Add(Op::kMatmul, {Read(x), Read(b.Input("w", {4, 4})), {}, Write(y)});
  EXPECT_THAT(Verify(RunInPlace(b, y, x).plan()),
              Contains(HasSubstr("overwrites its operand 0")));
}

TEST(VerifyTest, InPlaceOverWhatTheNextIterationNeedsIsCaught) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.Loop(2);
  const Tensor y = b.Negated("y", x);
  b.Add(Op::kEnd);
  EXPECT_THAT(Verify(RunInPlace(b, y, x).plan()),
              Contains(HasSubstr("next iteration")));
}

TEST(VerifyTest, AnOverlapNamesBothBuffers) {
  TestGraph b;
  b.Output(b.Negated("second", b.Input("first", {16})));
  TestPlan plan(b.graph, {.as_given = true});
  plan.MoveOnto("second", "first");
  EXPECT_THAT(Verify(plan.plan()),
              Contains(HasSubstr("'first' and 'second' share bytes")));
}

TEST(VerifyTest, ABufferOfTheBodyMayNotTakeWhatTheLoopStillReads) {
  TestGraph b;
  const Tensor x = b.Input("x", {16});
  b.Loop(2);
  b.Negated("later", b.Negated("first", x));
  b.Add(Op::kEnd);
  TestPlan plan(b.graph, {.as_given = true});
  plan.MoveOnto("later", "x");
  EXPECT_THAT(Verify(plan.plan()),
              Contains(HasSubstr("'x' and 'later' share bytes")));
}

TEST(VerifyTest, SharingAcrossStreamsNeedsAnEvent) {
  TestGraph b;
  b.Fill(b.New("first", {16}), 1);
  b.stream = 1;
  b.Fill(b.New("second", {16}), 2);
  TestPlan plan(b.graph, {.as_given = true});
  plan.MoveOnto("second", "first");
  EXPECT_THAT(Verify(plan.plan()),
              Contains(HasSubstr("no event orders step 0")));
}

TEST(VerifyTest, AWriteMustWaitForAnotherStreamsRead) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.Output(b.Negated("y", x));
  b.stream = 1;
  b.Fill(x, 0);
  EXPECT_THAT(Verify(TestPlan(b.graph, {.as_given = true}).plan()),
              Contains(HasSubstr("race for 'x'")));
}

TEST(VerifyTest, AWaitNeedsAnEarlierRecord) {
  TestGraph b;
  b.Wait(0);
  b.stream = 1;
  b.Record(0);
  EXPECT_THAT(Verify(TestPlan(b.graph, {.as_given = true}).plan()),
              Contains(HasSubstr("no earlier step records")));
}

TEST(VerifyTest, AResultOfOnlyOneArmMayBeUnwritten) {
  TestGraph b;
  const Tensor y = b.New("y", {4});
  b.Add(Op::kIf, {Read(b.Input("flag", {}, DType::kBool))});
  b.Fill(y, 1);
  b.Add(Op::kEnd);
  b.Output(y);
  EXPECT_THAT(Verify(TestPlan(b.graph, {.as_given = true}).plan()),
              Contains(HasSubstr("may not have been written")));
}

TEST(VerifyTest, AFalseFigureIsCaught) {
  TestGraph b;
  b.Output(b.Input("x", {16}));
  TestPlan plan(b.graph, {.as_given = true});
  ASSERT_TRUE(
      plan.Edit([](fb::ProgramT& p) { p.lower_bound_bytes = 32; }).ok());
  EXPECT_THAT(Verify(plan.plan()),
              Contains(HasSubstr("as 32 bytes, but it is 64")));
}

}  // namespace
}  // namespace memplan
