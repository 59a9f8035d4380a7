#include "planner/analysis/lifetimes.h"

#include <gmock/gmock.h>

#include <map>

#include "profiler/verify/verify.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using Lives = std::map<std::string, std::pair<int64_t, int64_t>>;

// Also has the verifier, which derives them again, agree on the peak.
Lives LivesOf(const TestGraph& b) {
  EXPECT_THAT(Verify(TestPlan(b.graph, {.as_given = true}).plan()),
              testing::IsEmpty());
  const ArenaProblem found = Must(FindLifetimes(Normalize(b.graph), 64));
  Lives lives;
  for (const Buffer& buffer : found.problem.buffers) {
    lives[buffer.name] = {buffer.live.begin, buffer.live.end};
  }
  return lives;
}

TEST(LifetimesTest, AViewKeepsItsBaseAlive) {
  TestGraph b;
  const Tensor base = b.Negated("base", b.Input("x", {4, 4}));
  const Tensor view = Select(Transpose(base, 0, 1), 0, 2);
  b.Negated("unused", base);
  b.Output(Slice(b.Negated("result", view), 0, 1, 1));
  b.Fill(b.New("late", {4}), 1);
  EXPECT_EQ(LivesOf(b), (Lives{{"x", {0, 1}},
                               {"base", {0, 3}},
                               {"unused", {1, 2}},
                               {"result", {2, 4}},
                               {"late", {3, 4}}}));
}

TEST(LifetimesTest, InputsCoexistEvenWithoutNodes) {
  TestGraph b;
  b.Input("unused", {4});
  b.Output(b.Input("x", {4}));
  EXPECT_EQ(LivesOf(b), (Lives{{"unused", {0, 1}}, {"x", {0, 1}}}));
}

TEST(LifetimesTest, AnInputThatIsReadBackLastsToTheEnd) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.entry().inputs[0].operand.access = Access::kUpdate;
  b.Apply(Function::kNeg, {x}, x);
  b.Fill(b.New("late", {4}), 1);
  EXPECT_EQ(LivesOf(b)["x"], Lives::mapped_type(0, 2));
}

TEST(LifetimesTest, WhatMightBeAViewKeepsItsInputAlive) {
  TestGraph b;
  Tensor x = b.Input("x", {4});
  for (const char* name : {"first", "second"}) {
    const Tensor y = b.New(name, {4});
    Node& node = b.Add(Op::kOpaque, {Read(x), Write(y)});
    node.attributes.kernel = "custom";
    node.operands[0].may_alias = node.operands[1].may_alias = true;
    x = y;
  }
  b.Output(b.Negated("result", b.Negated("copy", x)));
  EXPECT_EQ(LivesOf(b), (Lives{{"x", {0, 3}},
                               {"first", {0, 3}},
                               {"second", {1, 3}},
                               {"copy", {2, 4}},
                               {"result", {3, 4}}}));
}

TEST(LifetimesTest, WhatCrossesALoopSpansIt) {
  TestGraph b;
  const Tensor x = b.Input("x", {3, 4});
  const Tensor y = b.New("y", {3, 4});
  const VariableId i = b.Loop(3);
  const Tensor row = b.Negated("row", Select(x, 0, i));
  b.Copy(b.Negated("again", row), Select(y, 0, i));
  b.Add(Op::kEnd);
  b.Output(y);
  EXPECT_EQ(
      LivesOf(b),
      (Lives{
          {"x", {0, 5}}, {"row", {1, 3}}, {"again", {2, 4}}, {"y", {0, 5}}}));
}

TEST(LifetimesTest, TheArmsOfABranchShare) {
  TestGraph b;
  const Tensor x = b.Input("x", {16});
  const Tensor y = b.New("y", {16});
  b.Add(Op::kIf, {Read(b.Input("flag", {}, DType::kBool))});
  b.Copy(b.Negated("then", x), y);
  b.Add(Op::kElse);
  b.Copy(b.Negated("else", x), y);
  b.Add(Op::kEnd);
  b.Output(y);
  EXPECT_EQ(TestPlan(b.graph, {.as_given = true}).arena_bytes(), 3 * 64);
}

TEST(LifetimesTest, StreamsShareOnlyOnceAnEventOrdersThem) {
  for (const bool ordered : {false, true}) {
    TestGraph b;
    b.Fill(b.New("first", {16}), 1);
    if (ordered) b.Record(0);
    b.stream = 1;
    if (ordered) b.Wait(0);
    b.Fill(b.New("second", {16}), 2);
    const TestPlan plan(b.graph, {.as_given = true});
    EXPECT_EQ(plan.table().lower_bound_bytes(), 64);
    EXPECT_EQ(plan.arena_bytes(), ordered ? 64 : 128);
  }
}

TEST(LifetimesTest, OverflowingSizesAreRefused) {
  TestGraph b;
  for (const char* name : {"a", "b", "c"}) b.Input(name, {int64_t{1} << 57});
  EXPECT_THAT(llvm::toString(FindLifetimes(b.graph, 64).takeError()),
              testing::HasSubstr("overflow"));
}

}  // namespace
}  // namespace memplan
