#include "planner/analysis/footprint.h"
#include "planner/transform/simplify/simplify.h"
#include "tests/planner/transform/simplify/checks.h"

namespace memplan {
namespace {

Graph WithoutConcats(const TestGraph& b) {
  Graph graph = ElideConcats(b.graph, kTestAlignment).graph;
  ExpectSameOutputs(b.graph, graph);
  EXPECT_LE(PeakBytes(graph, kTestAlignment),
            PeakBytes(b.graph, kTestAlignment));
  return graph;
}

// Along the last axis.
Tensor Concatenated(TestGraph& b, const std::vector<Tensor>& parts) {
  Dims shape = parts[0].shape;
  shape.back() = 0;
  for (const Tensor& part : parts) shape.back() += part.shape.back();
  Tensor whole = b.New("whole", shape);
  int64_t start = 0;
  for (const Tensor& part : parts) {
    b.Copy(part, Slice(whole, shape.size() - 1, start, part.shape.back()));
    start += part.shape.back();
  }
  return whole;
}

TEST(ConcatsTest, ProducersWriteIntoNestedConcatenations) {
  TestGraph b;
  const Tensor x = b.Input("x", {2, 4});
  const Tensor first = Multiplied(b, x, b.Stored("w", {4, 8}, Space::kWeight));
  const Tensor inner = Concatenated(b, {first, b.Negated("second", x)});
  b.Output(Concatenated(b, {inner, b.Negated("third", x)}));
  const Graph graph = WithoutConcats(b);
  EXPECT_EQ(Steps(graph), "matmul elementwise elementwise");
  EXPECT_EQ(PeakBytes(graph, kTestAlignment), 32 + 128);
}

TEST(ConcatsTest, AStepThatRanInPlaceStillDoes) {
  TestGraph b;
  const Tensor x = b.Input("x", {1, 4});
  const Tensor weight = b.Stored("w", {4, 32}, Space::kWeight);
  const auto branch = [&] {
    return b.Negated("twice", b.Negated("once", Multiplied(b, x, weight)));
  };
  b.Output(Concatenated(b, {branch(), branch()}));
  EXPECT_EQ(PeakBytes(WithoutConcats(b), kTestAlignment), 16 + 256);
}

TEST(ConcatsTest, APartMayHaveOtherReadersAndAppearTwice) {
  TestGraph b;
  const Tensor part = b.Negated("part", b.Input("x", {4}));
  b.Output(Concatenated(b, {part, b.Negated("other", part), part}));
  b.Output(b.Negated("later", part));
  EXPECT_EQ(Steps(WithoutConcats(b)),
            "elementwise elementwise copy elementwise");
}

TEST(ConcatsTest, KeepsTheCopyWhenEitherSideChangesAfterIt) {
  for (const bool whole_changes : {false, true}) {
    TestGraph b;
    const Tensor x = b.Input("x", {4});
    const Tensor part = b.Negated("part", x);
    const Tensor whole = Concatenated(b, {part, x});
    b.Fill(whole_changes ? whole : part, 7);
    b.Output(whole);
    b.Output(b.Negated("later", part));
    EXPECT_EQ(Steps(WithoutConcats(b)), Steps(b.graph));
  }
}

TEST(ConcatsTest, KeepsTheCopyWhileItsPlaceIsStillInUse) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor whole = b.New("whole", {8});
  b.Fill(whole, 7);
  const Tensor part = b.Negated("part", x);
  b.Output(b.Negated("before", whole));
  b.Copy(part, Slice(whole, 0, 0, 4));
  b.Output(whole);
  EXPECT_EQ(Steps(WithoutConcats(b)), Steps(b.graph));
}

TEST(ConcatsTest, TheWholeIsNotBornBeforeAPeak) {
  TestGraph b;
  const Tensor early = b.Negated("early", b.Input("x", {4}));
  const Tensor large = Cloned(b, *Broadcast(early, {64, 4}));
  const Tensor small =
      *Broadcast(Cloned(b, Slice(Select(large, 0, 0), 0, 0, 1)), {4});
  b.Output(Concatenated(b, {early, b.Negated("late", small)}));
  EXPECT_EQ(Steps(WithoutConcats(b)), "elementwise copy copy elementwise copy");
}

TEST(ConcatsTest, ALoopsBodyWritesItsRowDirectly) {
  TestGraph b;
  const Tensor x = b.Input("x", {3, 4});
  const Tensor rows = b.New("rows", {3, 4});
  const VariableId i = b.Loop(3);
  b.Copy(b.Negated("row", Select(x, 0, i)), Select(rows, 0, i));
  b.Add(Op::kEnd);
  b.Output(rows);
  EXPECT_EQ(Steps(WithoutConcats(b)), "loop elementwise end");
}

TEST(ConcatsTest, KeepsACopyThatMayNotRun) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  const Tensor never = b.New("never", {1}, DType::kBool);
  b.Apply(Function::kLt, {x, x}, never);
  const Tensor whole = b.New("whole", {2});
  b.Fill(whole, 7);
  const Tensor part = b.Negated("part", x);
  b.Add(Op::kIf, {Read(never)});
  b.Copy(part, Slice(whole, 0, 0, 1));
  b.Add(Op::kEnd);
  b.Output(whole);
  EXPECT_EQ(Steps(WithoutConcats(b)), Steps(b.graph));
}

}  // namespace
}  // namespace memplan
