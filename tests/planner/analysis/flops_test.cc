#include <gtest/gtest.h>

#include "planner/analysis/counts.h"
#include "tests/support/test_graph.h"

namespace memplan {
namespace {

TEST(FlopsTest, AMultiplyAddCountsTwoAndACopyNothing) {
  TestGraph b;
  const Tensor y = b.New("y", {7, 2, 5});
  b.Add(
      Op::kMatmul,
      {Read(b.New("a", {7, 2, 3})), Read(b.New("b", {7, 3, 5})), {}, Write(y)});
  b.Copy(y, b.New("copy", y.shape));
  EXPECT_EQ(CountFlops(b.graph), 2 * 7 * 2 * 3 * 5);
}

TEST(FlopsTest, ATransposedConvolutionCostsAsMuchAsItsMirror) {
  TestGraph b;
  const Tensor large = b.New("large", {1, 4, 8});
  const Tensor small = b.New("small", {1, 6, 4});
  const Tensor weight = b.New("weight", {6, 2, 3});
  for (const bool transposed : {false, true}) {
    Node& conv = b.Add(Op::kConv, {Read(transposed ? small : large),
                                   Read(weight),
                                   {},
                                   Write(transposed ? large : small)});
    conv.attributes = {.strides = {2}, .groups = 2, .transposed = transposed};
    EXPECT_EQ(CountFlops(conv), 2 * 6 * 4 * 2 * 3);
  }
}

TEST(FlopsTest, AttentionCountsAsItsParts) {
  TestGraph b;
  const Tensor q = b.New("q", {2, 4, 3, 8});
  const Tensor k = b.New("k", {2, 4, 5, 8});
  const Tensor v = b.New("v", {2, 4, 5, 6});
  const Tensor mask = b.New("mask", {2, 4, 3, 5});
  const Tensor scores = b.New("scores", mask.shape);
  const Tensor y = b.New("y", {2, 4, 3, 6});
  b.Add(Op::kMatmul, {Read(q), Read(Transpose(k, 2, 3)), {}, Write(scores)});
  b.Apply(Function::kAdd, {scores, mask}, scores);
  b.Add(Op::kSoftmax, {Read(scores), Write(scores)});
  b.Add(Op::kMatmul, {Read(scores), Read(v), {}, Write(y)});
  const Node fused{
      .op = Op::kAttention,
      .operands = {Read(q), Read(k), Read(v), Read(mask), Write(y), {}}};
  EXPECT_EQ(CountFlops(fused), CountFlops(b.graph));
}

TEST(FlopsTest, LoopsMultiplyAndABranchTakesItsDearerArm) {
  TestGraph b;
  const Tensor x = b.Input("x", {10});
  b.Loop(3);
  b.Add(Op::kIf, {{}});
  b.Loop(4);
  b.Negated("often", x);
  b.Add(Op::kEnd);
  b.Add(Op::kElse);
  b.Negated("once", x);
  b.Add(Op::kEnd);
  b.Add(Op::kEnd);
  b.Negated("after", x);
  EXPECT_EQ(CountFlops(b.graph), 3 * 4 * 10 + 10);
}

}  // namespace
}  // namespace memplan
