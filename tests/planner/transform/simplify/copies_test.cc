#include "planner/analysis/footprint.h"
#include "planner/transform/simplify/simplify.h"
#include "tests/planner/transform/simplify/checks.h"

namespace memplan {
namespace {

Graph WithoutCopies(const TestGraph& b) {
  Graph graph = ElideCopies(b.graph, kTestAlignment).graph;
  ExpectSameOutputs(b.graph, graph);
  EXPECT_LE(PeakBytes(graph, kTestAlignment),
            PeakBytes(b.graph, kTestAlignment));
  return graph;
}

Tensor WithLiteral(TestGraph& b, Function function, const Tensor& x,
                   double literal, uint8_t slot = 1) {
  Tensor y = b.New("y", x.shape, x.dtype);
  b.Apply(function, {x}, y);
  b.entry().nodes.back().attributes.literals = {
      {static_cast<int64_t>(literal), literal, slot}};
  return y;
}

TEST(CopiesTest, ReadersViewTheSourceOfAChainOfClones) {
  TestGraph b;
  b.Output(b.Negated("y", Cloned(b, Cloned(b, b.Input("x", {4})))));
  EXPECT_EQ(Steps(WithoutCopies(b)), "elementwise");
}

TEST(CopiesTest, RemovesOnlyIdentitiesThatAreExact) {
  const auto goes = [](Function function, double literal, uint8_t slot,
                       DType dtype = DType::kF32) {
    TestGraph b;
    const Tensor x = b.Input("x", {4}, dtype);
    b.Output(b.Negated("z", WithLiteral(b, function, x, literal, slot)));
    return !ElideCopies(b.graph, kTestAlignment).sites.empty();
  };
  EXPECT_TRUE(goes(Function::kMul, 1, 0));
  EXPECT_TRUE(goes(Function::kPow, 1, 1));
  EXPECT_TRUE(goes(Function::kSub, 0, 1));
  EXPECT_FALSE(goes(Function::kPow, 1, 0));
  EXPECT_FALSE(goes(Function::kAdd, 0, 1));
  EXPECT_FALSE(goes(Function::kSub, -0.0, 1));
  // Both would round through f32.
  EXPECT_FALSE(goes(Function::kMul, 1, 1, DType::kF64));
  EXPECT_FALSE(goes(Function::kMul, 1, 1, DType::kI32));
}

TEST(CopiesTest, KeepsACloneWhoseSourceChangesWhileItIsNeeded) {
  TestGraph b;
  const Tensor state = b.Stored("state", {4}, Space::kState);
  const Tensor old = Cloned(b, state);
  // The write follows the read in the list, but not in the next iteration.
  const Tensor rows = b.New("rows", {2, 4});
  const VariableId i = b.Loop(2);
  b.Apply(Function::kNeg, {old}, Select(rows, 0, i));
  b.Apply(Function::kAdd, {state, state}, state);
  b.Add(Op::kEnd);
  b.Output(rows);
  EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
}

TEST(CopiesTest, AnOutputGetsNoAlias) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.Negated("y", x);
  b.Output(y);
  for (const Tensor& source : {x, y, b.Stored("weight", {4}, Space::kWeight),
                               b.Stored("state", {4}, Space::kState)}) {
    b.Output(Cloned(b, source));
  }
  EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
}

TEST(CopiesTest, AProductWritesItsTransposedResultIntoTheOutput) {
  TestGraph b;
  const Tensor heads = Multiplied(b, b.Input("x", {2, 3, 4}),
                                  b.Stored("w", {2, 4, 4}, Space::kWeight));
  const Tensor y = Cloned(b, Transpose(heads, 0, 1));
  b.Output(y);
  const Graph graph = WithoutCopies(b);
  EXPECT_EQ(Steps(graph), "matmul");
  EXPECT_EQ(graph.entry_points[0].outputs[0].operand.tensor, y);
}

TEST(CopiesTest, KeepsACopyThatGivesAKernelItsUnitStride) {
  TestGraph b;
  const Tensor x = b.Negated("t", b.Input("x", {4, 4}));
  const Tensor y = b.New("y", {4, 4});
  b.Add(Op::kSoftmax, {Read(Cloned(b, Transpose(x, 0, 1))), Write(y)});
  b.Output(y);
  EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
}

TEST(CopiesTest, KeepsACopyThatPacksAnImageOrDecidesTheOrderOfASum) {
  for (const Op op : {Op::kPool, Op::kReduce}) {
    TestGraph b;
    const Tensor packed = Cloned(b, Slice(b.Input("x", {1, 1, 4, 8}), 3, 0, 4));
    const Tensor y =
        b.New("y", op == Op::kPool ? Dims{1, 1, 1, 1} : Dims{1, 1});
    Node& node = b.Add(op, {Read(packed), Write(y)});
    node.attributes.axes = 2;
    node.attributes.pooling = Pooling::kAdaptiveAverage;
    if (op == Op::kPool) node.operands.emplace_back();
    b.Output(y);
    EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
  }
}

TEST(CopiesTest, KeepsASmallSliceThatLetsALargeBufferDie) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  const Tensor large = b.Negated("large", *Broadcast(x, {64}));
  const Tensor slice = Cloned(b, Slice(large, 0, 3, 1));
  const Tensor next = b.Negated("next", *Broadcast(slice, {64}));
  b.Output(next);
  EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
}

TEST(CopiesTest, ASplitGoesThoughNoneOfItsCopiesCouldAlone) {
  TestGraph b;
  const Tensor whole = b.Input("x", {32});
  const Tensor first = Cloned(b, Slice(whole, 0, 0, 16));
  const Tensor second = Cloned(b, Slice(whole, 0, 16, 16));
  const Tensor y = b.New("y", {2, 16});
  b.Apply(Function::kAdd,
          {*Broadcast(first, y.shape), *Broadcast(second, y.shape)}, y);
  b.Output(y);
  EXPECT_EQ(Steps(WithoutCopies(b)), "elementwise");
}

TEST(CopiesTest, AConstantThatIsOnlyReadBecomesOneElement) {
  TestGraph b;
  const Tensor x = b.Input("x", {64});
  const Tensor full = b.New("full", {64});
  const Tensor y = b.New("y", {64});
  b.Fill(full, 2);
  b.Apply(Function::kAdd, {full, x}, y);
  b.Output(y);
  EXPECT_EQ(PeakBytes(WithoutCopies(b), kTestAlignment), 256 + 4);
}

TEST(CopiesTest, AttentionReadsRepeatedHeadsWhereTheyAre) {
  TestGraph b;
  const auto repeated = [&](const char* name) {
    const Tensor heads = Transpose(b.Input(name, {1, 3, 2, 4}), 1, 2);
    return *Reshape(Cloned(b, *Broadcast(Unsqueeze(heads, 2), {1, 2, 3, 3, 4})),
                    {1, 6, 3, 4});
  };
  const Tensor q = b.Input("q", {1, 6, 3, 4});
  const Tensor y = b.New("y", q.shape);
  b.Add(Op::kAttention,
        {Read(q), Read(repeated("k")), Read(repeated("v")), {}, Write(y), {}})
      .attributes.alpha = 0.001;
  b.Output(Cloned(b, Transpose(y, 1, 2)));
  EXPECT_EQ(Steps(WithoutCopies(b)), "attention");
}

TEST(CopiesTest, LeavesTheOperandsOfOpaqueSteps) {
  TestGraph b;
  const Tensor result = b.New("result", {4});
  AddOpaque(b, {Read(Cloned(b, b.Input("x", {4}))), Write(result)});
  b.Output(Cloned(b, result));
  EXPECT_THAT(ElideCopies(b.graph, kTestAlignment).sites, testing::IsEmpty());
}

TEST(CopiesTest, KeepsACopyThatAnotherStreamReads) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor snapshot = Cloned(b, x);
  b.Record(0);
  b.stream = 1;
  b.Wait(0);
  b.Output(b.Negated("y", snapshot));
  b.stream = 0;
  b.Fill(x, 0);
  EXPECT_EQ(Steps(WithoutCopies(b)), Steps(b.graph));
}

}  // namespace
}  // namespace memplan
