#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "planner/analysis/footprint.h"
#include "planner/transform/fuse/fuse.h"
#include "tests/planner/transform/fuse/fixture.h"

namespace memplan {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr double kLowestFloat = std::numeric_limits<float>::lowest();

// Two batches of 4 heads, with 24 queries and 32 keys of 3 elements.
class AttentionTest : public testing::Test, public Formulas {
 protected:
  using enum fb::Function;

  static Tensor Flat(const Tensor& x) {
    return Reshape(x, {8, x.shape[2], x.shape[3]}).value();
  }

  // As Core ATen does it, with batches and heads as one axis.
  Tensor Product(const Tensor& left, const Tensor& right) {
    const Tensor y = Matmul(Flat(left), Flat(right));
    return Reshape(y, {2, 4, y.shape[1], y.shape[2]}).value();
  }

  Tensor Scores() {
    return Product(Given({2, 4, 24, 3}), Transpose(Given({2, 4, 32, 3}), 2, 3));
  }

  void Weigh(const Tensor& p) { Output(Product(p, Given({2, 4, 32, 3}))); }

  // Two heads, each twice.
  Tensor Repeated(const Tensor& x) {
    const Tensor wide = Broadcast(Unsqueeze(x, 2), {2, 2, 2, 32, 3}).value();
    return Reshape(Cast(wide, x.dtype), {2, 4, 32, 3}).value();
  }

  // About half of its rows are wholly false.
  Tensor Keep() {
    return Map(kLogicalAnd, {Given({2, 1, 24, 32}, DType::kBool),
                             Given({2, 1, 24, 1}, DType::kBool)});
  }

  Tensor SafeSoftmax(const Tensor& x) {
    const Tensor p = Softmax(x);
    const Tensor seen = Map(kLogicalNot, {Map(kEq, {x, kMinusInfinity})});
    const Tensor none = Map(kLogicalNot, {Reduce(Reduction::kAny, seen)});
    return Map(kWhere, {none, Filled(x.shape, 0), p});
  }

  // The one kAttention, which must have left no softmax or product.
  Node Fused(float tolerance = 1e-5F) {
    const std::vector<Node> nodes =
        FuseAndCompare(FuseAttention, graph, tolerance);
    EXPECT_EQ(std::ranges::count(nodes, Op::kSoftmax, &Node::op), 0);
    EXPECT_EQ(std::ranges::count(nodes, Op::kMatmul, &Node::op), 0);
    const auto found = std::ranges::find(nodes, Op::kAttention, &Node::op);
    return found == nodes.end() ? Node{.operands = std::vector<Operand>(6)}
                                : *found;
  }

  bool Declines() { return FuseAttention(graph, {}).sites.empty(); }
};

TEST_F(AttentionTest, TheCoreAtenFormGetsGroupedHeadsAndABoolMask) {
  const Tensor k = Repeated(Given({2, 2, 32, 3}));
  const Tensor v = Repeated(Given({2, 2, 32, 3}));
  const Tensor mask =
      Map(kWhere, {Keep(), Filled({}, 0), Filled({}, kMinusInfinity)});
  const Tensor scores = Product(Map(kMul, {Given({2, 4, 24, 3}), 0.5}),
                                Transpose(Map(kMul, {k, 3.0}), 2, 3));
  Output(Product(SafeSoftmax(Map(kAdd, {scores, mask})), v));

  const Node node = Fused();

  EXPECT_EQ(node.attributes.alpha, 1.5);
  EXPECT_EQ(node.operands[1].tensor.shape, (Dims{2, 2, 32, 3}));
  EXPECT_EQ(node.operands[3].tensor.dtype, DType::kBool);
  EXPECT_LT(PeakBytes(FuseAttention(graph, {}).graph, 1), 8 * 24 * 32 * 4);
}

TEST_F(AttentionTest, ABatchIsNarrowedStraightIntoRowsOfAllItsHeads) {
  const auto widened = [&](int64_t rows) {
    return Cast(Given({2, 4, rows, 3}, DType::kBF16), DType::kF32);
  };
  const Tensor q = widened(24);
  const Tensor k = widened(32);
  const Tensor v = widened(32);
  const Tensor y = Product(Softmax(Product(q, Transpose(k, 2, 3))), v);
  Output(Cast(Cast(Transpose(y, 1, 2), DType::kBF16), DType::kF32));

  EXPECT_EQ(Fused(2e-2F).operands[1].tensor.dtype, DType::kBF16);
}

TEST_F(AttentionTest, ScalesInWeightsStayThere) {
  const Tensor scale = Weight(0.7);
  const Tensor k = Map(kMul, {Repeated(Given({2, 2, 32, 3})), scale});
  const Tensor scores = Product(Given({2, 4, 24, 3}), Transpose(k, 2, 3));
  const Tensor mask = Map(kWhere, {Keep(), 0.0, Weight(kMinusInfinity)});
  const Tensor p = Softmax(Map(kAdd, {Map(kDiv, {scores, scale}), mask}));
  Output(Product(Map(kWhere, {Map(kIsNan, {p}), Weight(0), p}),
                 Repeated(Given({2, 2, 32, 3}))));

  const Node node = Fused();

  EXPECT_EQ(node.attributes.alpha, 1);
  EXPECT_EQ(node.operands[1].tensor.shape, (Dims{2, 2, 32, 3}));
}

TEST_F(AttentionTest, TheLowestFloatLeavesAHiddenRowUniform) {
  Weigh(Softmax(Map(kWhere, {Keep(), kLowestFloat, Scores()})));
  Fused();
}

TEST_F(AttentionTest, SoDoesAFillThatWouldNotSwallowTheScores) {
  Weigh(Softmax(Map(kWhere, {Keep(), Scores(), -1e4})));
  Fused();
}

TEST_F(AttentionTest, AndTheLowestHalfWhenItIsAdded) {
  const Tensor mask =
      Cast(Map(kWhere, {Given({24, 1}, DType::kBool), 0.0, Weight(-65504)}),
           DType::kF16);
  const Tensor sum = Map(kAdd, {Cast(Scores(), DType::kF16), mask});
  Weigh(Softmax(Cast(sum, DType::kF32)));
  Fused(2e-3F);
}

TEST_F(AttentionTest, AFillThatKeepsSomeWeightIsLeftAlone) {
  Weigh(Softmax(Map(kWhere, {Keep(), Scores(), -3.0})));
  EXPECT_TRUE(Declines());
}

TEST_F(AttentionTest, ABiasAScaleAndAMaskBecomeOneMask) {
  const Tensor bias = Given({24, 32});
  const Tensor scores = Scores();
  Node& product = entry().nodes.back();
  product.operands[2] = Read(Broadcast(bias, {8, 24, 32}).value());
  product.attributes.alpha = 2;
  product.attributes.beta = 3;
  const Tensor scaled = Map(kDiv, {scores, 4.0});
  Weigh(SafeSoftmax(Map(
      kWhere, {Given({2, 1, 1, 32}, DType::kBool), kMinusInfinity, scaled})));
  EXPECT_EQ(Fused().attributes.alpha, 0.5);
}

TEST_F(AttentionTest, ScoresMayBeTransposedAndChangedInPlace) {
  const Tensor scores = Matmul(Given({32, 3}), Given({3, 24}));
  Apply(kAdd, {scores, Broadcast(Given({32, 1}), {32, 24}).value()}, scores);
  Output(Matmul(Softmax(Transpose(scores, 0, 1)), Given({32, 3})));
  Fused();
}

TEST_F(AttentionTest, OperandsThatWereWidenedStayNarrow) {
  const auto widened = [&](int64_t rows) {
    return Cast(Given({2, 4, rows, 3}, DType::kBF16), DType::kF32);
  };
  const Tensor p = Softmax(Product(widened(24), Transpose(widened(32), 2, 3)));
  Output(Cast(Cast(Product(p, widened(32)), DType::kBF16), DType::kF32));
  EXPECT_EQ(Fused(1e-2F).operands[1].tensor.dtype, DType::kBF16);
}

TEST_F(AttentionTest, AnAttentionStepLosesItsRepeatedHeads) {
  const Tensor y = New("y", {2, 4, 24, 3});
  Add(Op::kAttention,
      {Read(Given({2, 4, 24, 3})), Read(Repeated(Given({2, 2, 32, 3}))),
       Read(Repeated(Given({2, 2, 32, 3}))), Operand(), Write(y), Operand()});
  Output(y);
  EXPECT_EQ(OpsOf(FuseAndCompare(FuseAttention, graph, 0)),
            std::vector{Op::kAttention});
}

TEST_F(AttentionTest, HeadsThatAlternateAreNotGroups) {
  const auto tiled = [&] {
    const Tensor x = Unsqueeze(Given({2, 2, 32, 3}), 1);
    const Tensor wide = Broadcast(x, {2, 2, 2, 32, 3}).value();
    return Reshape(Cast(wide, x.dtype), {2, 4, 32, 3}).value();
  };
  const Tensor scores = Product(Given({2, 4, 24, 3}), Transpose(tiled(), 2, 3));
  Output(Product(Softmax(scores), tiled()));
  EXPECT_EQ(ElementCount(Fused().operands[1].tensor.shape), 8 * 32 * 3);
}

TEST_F(AttentionTest, ASoftmaxOverTheQueriesIsLeftAlone) {
  const Tensor scores = Matmul(Given({32, 3}), Given({3, 32}));
  Output(Matmul(Transpose(Softmax(scores), 0, 1), Given({32, 3})));
  EXPECT_TRUE(Declines());
}

TEST_F(AttentionTest, ProbabilitiesThatOthersReadAreLeftAlone) {
  const Tensor p = Softmax(Scores());
  Weigh(p);
  Output(Reduce(Reduction::kMax, p));
  EXPECT_TRUE(Declines());
}

TEST_F(AttentionTest, KeysThatChangeMeanwhileAreLeftAlone) {
  const Tensor k = Given({3, 32});
  const Tensor p = Softmax(Matmul(Given({24, 3}), k));
  Fill(Select(k, 0, 0), 1);
  Output(Matmul(p, Given({32, 3})));
  EXPECT_TRUE(Declines());
}

TEST_F(AttentionTest, NothingChangesWithinTheGoal) {
  Weigh(Softmax(Scores()));
  const int64_t peak = PeakBytes(graph, 1);
  EXPECT_TRUE(FuseAttention(graph, {peak}).sites.empty());
  EXPECT_EQ(FuseAttention(graph, {peak - 1}).sites.size(), 1);
}

}  // namespace
}  // namespace memplan
