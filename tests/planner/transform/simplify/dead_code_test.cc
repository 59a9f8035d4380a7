#include "planner/transform/simplify/simplify.h"
#include "tests/planner/transform/simplify/checks.h"

namespace memplan {
namespace {

Graph WithoutDeadCode(const TestGraph& b) {
  Graph graph = RemoveDeadCode(b.graph).graph;
  ExpectSameOutputs(b.graph, graph);
  return graph;
}

TEST(DeadCodeTest, RemovesAChainThatLeadsNowhere) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  Cloned(b, Cloned(b, x));
  b.Output(b.Negated("y", x));
  EXPECT_EQ(Steps(WithoutDeadCode(b)), "elementwise");
  EXPECT_EQ(RemoveDeadCode(b.graph).sites.size(), 2U);
}

TEST(DeadCodeTest, RemovesAWriteAfterTheLastReadButNotOneToState) {
  TestGraph b;
  const Tensor t = b.Negated("t", b.Input("x", {4}));
  b.Output(b.Negated("y", t));
  b.Copy(t, b.Stored("state", {4}, Space::kState));
  b.Fill(t, 0);
  EXPECT_EQ(Steps(WithoutDeadCode(b)), "elementwise elementwise copy");
}

TEST(DeadCodeTest, KeepsAWriteThatTheNextIterationReads) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor carried = Cloned(b, x);
  const Tensor rows = b.New("rows", {3, 4});
  const VariableId i = b.Loop(3);
  b.Copy(carried, Select(rows, 0, i));
  b.Fill(b.New("dead", {4}), 1);
  b.Apply(Function::kAdd, {carried, x}, carried);
  b.Add(Op::kEnd);
  b.Output(rows);
  EXPECT_EQ(Steps(WithoutDeadCode(b)), "copy loop copy elementwise end");
}

TEST(DeadCodeTest, RemovesEmptiedRegionsWithTheirCondition) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  const Tensor condition = b.New("condition", {1}, DType::kBool);
  b.Apply(Function::kLt, {x, x}, condition);
  b.Loop(2);
  b.Add(Op::kIf, {Read(condition)});
  Cloned(b, x);
  b.Add(Op::kElse);
  b.Add(Op::kEnd);
  b.Add(Op::kEnd);
  b.Output(b.Negated("y", x));
  EXPECT_EQ(Steps(WithoutDeadCode(b)), "elementwise");
}

TEST(DeadCodeTest, DropsOnlyTheUnreadStatisticOfANorm) {
  TestGraph b;
  const Tensor x = b.Input("x", {2, 4});
  const Tensor rstd = b.New("rstd", {2});
  b.Add(Op::kNorm, {Read(x),
                    {},
                    {},
                    Write(b.New("y", {2, 4})),
                    Write(b.New("mean", {2})),
                    Write(rstd)})
      .attributes.centered = true;
  b.Output(rstd);
  const Node norm = WithoutDeadCode(b).entry_points[0].nodes.at(0);
  EXPECT_TRUE(norm.operands[3].present());
  EXPECT_FALSE(norm.operands[4].present());
  EXPECT_TRUE(norm.operands[5].present());
}

TEST(DeadCodeTest, KeepsOpaqueStepsAndWritesThroughAPossibleView) {
  TestGraph b;
  Operand base = Read(b.Negated("base", b.Input("x", {4})));
  Operand view = Write(b.New("view", {4}));
  base.may_alias = view.may_alias = true;
  AddOpaque(b, {base, view});
  b.Fill(view.tensor, 0);
  EXPECT_EQ(Steps(RemoveDeadCode(b.graph).graph), "elementwise opaque fill");
}

}  // namespace
}  // namespace memplan
