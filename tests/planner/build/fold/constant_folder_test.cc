#include "planner/build/fold/constant_folder.h"

#include <gmock/gmock.h>

#include "planner/driver/planner.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::SizeIs;

TEST(ConstantFolderTest, FoldsAGraphThatNoReaderMade) {
  TestGraph b;
  const Tensor x = b.Input("x", {3});
  const Tensor minus = b.Negated("minus", b.Stored("w", {3}, Space::kWeight));
  const Tensor square = b.New("square", {3});
  b.Apply(Function::kMul, {minus, minus}, square);
  const Tensor y = b.New("y", {3});
  b.Apply(Function::kAdd, {x, square}, y);
  b.Output(y);
  {
    ConstantFolder folder(b.graph);
    std::erase_if(b.entry().nodes,
                  [&](const Node& node) { return folder.Fold(node); });
    EXPECT_THAT(folder.Numbers(minus),
                ElementsAre(Field(&Scalar::real, -1), Field(&Scalar::real, -2),
                            Field(&Scalar::real, -3)));
  }

  EXPECT_THAT(b.entry().nodes, SizeIs(1));
  const TestPlan plan(b.graph);
  EXPECT_THAT(Invoke(*plan.Load(), {ToArray({10, 20, 30}, {3})})[0],
              ElementsAre(11, 24, 39));
}

TEST(ConstantFolderTest, LeavesWhatDependsOnARun) {
  TestGraph b;
  const Tensor w = b.Stored("w", {2, 3}, Space::kWeight);
  const Tensor state = b.Stored("state", {2, 3}, Space::kState);
  b.Negated("of_state", state);
  b.Copy(w, state);
  b.Add(Op::kOpaque, {Read(w), Write(b.New("opaque", {3}))});
  b.Add(Op::kAllReduce, {Read(w), Write(b.New("sum", {2, 3}))});
  b.Negated("row", Select(w, 0, b.Loop(2)));

  ConstantFolder folder(b.graph);
  for (const Node& node : b.entry().nodes) EXPECT_FALSE(folder.Fold(node));
  EXPECT_EQ(folder.folded_steps(), 0);
}

TEST(NotesTest, ThePlannerReportsAGraphsNotes) {
  TestGraph b;
  b.Output(b.Negated("y", b.Input("x", {4})));
  b.graph.notes = {"Something was assumed."};

  llvm::Expected<Planned> planned =
      PlanJob({.programs = {Normalize(b.graph)}, .ranks = {Rank{}}}, {});

  ASSERT_TRUE(static_cast<bool>(planned));
  EXPECT_THAT(planned->notes, ElementsAre("Something was assumed."));
}

}  // namespace
}  // namespace memplan
