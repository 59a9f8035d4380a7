#include <gtest/gtest.h>

#include "planner/transform/fuse/fuse.h"
#include "tests/planner/transform/fuse/fixture.h"

namespace memplan {
namespace {

class NormsTest : public testing::Test, public Formulas {
 protected:
  using enum fb::Function;

  Tensor Mean(const Tensor& x) { return Reduce(Reduction::kMean, x); }
  Tensor Rstd(const Tensor& x) {
    return Map(kRsqrt, {Map(kAdd, {Mean(Map(kPow, {x, 2.0})), 0.1})});
  }
  std::vector<Op> Fused(float tolerance = 1e-5F) {
    return OpsOf(FuseAndCompare(FuseNorms, graph, tolerance));
  }
  bool Declines() { return FuseNorms(graph, {}).sites.empty(); }
};

TEST_F(NormsTest, AnRmsNormTakesInItsCastsAndWeight) {
  const Tensor weight = Given({32}, DType::kBF16);
  const Tensor x = Cast(Given({2, 6, 32}, DType::kBF16), DType::kF32);
  const Tensor normed = Cast(Map(kMul, {x, Rstd(x)}), DType::kBF16);
  Output(Cast(Map(kMul, {weight, normed}), DType::kF32));
  EXPECT_EQ(Fused(2e-2F),
            (std::vector{Op::kCopy, Op::kCopy, Op::kNorm, Op::kCopy}));
}

TEST_F(NormsTest, ALayerNormMayHaveItsNumbersInWeights) {
  const Tensor x = Given({6, 32});
  const Tensor d = Map(kSub, {x, Mean(x)});
  const Tensor variance = Mean(Map(kPow, {d, Weight(2)}));
  const Tensor spread = Map(kSqrt, {Map(kAdd, {variance, Weight(0.1)})});
  Output(Map(kAdd,
             {Map(kMul, {Map(kDiv, {d, spread}), Given({32})}), Given({32})}));
  EXPECT_EQ(Fused(), std::vector{Op::kNorm});
}

TEST_F(NormsTest, OnlyTheUncorrectedVarianceIsALayerNorms) {
  const Tensor x = Given({6, 32});
  const Tensor rstd = Map(kRsqrt, {Reduce(Reduction::kVariance, x)});
  Output(Map(kMul, {rstd, Map(kSub, {x, Mean(x)})}));
  EXPECT_EQ(Fused(), std::vector{Op::kNorm});
  entry().nodes[0].attributes.correction = 1;
  EXPECT_TRUE(Declines());
}

TEST_F(NormsTest, TheAxisNeedNotBeTheLast) {
  const Tensor x = Given({32, 6});
  const Tensor sum =
      Reduce(Reduction::kSum, Transpose(Map(kMul, {x, x}), 0, 1));
  const Tensor rstd = Map(kPow, {Map(kDiv, {sum, 32.0}), -0.5});
  Output(Map(kMul, {x, Transpose(rstd, 0, 1)}));
  EXPECT_EQ(Fused(), std::vector{Op::kNorm});
}

TEST_F(NormsTest, StatisticsOfTheOtherAxisAreLeftAlone) {
  const Tensor x = Given({8, 8});
  Output(Map(kMul, {x, Transpose(Rstd(x), 0, 1)}));
  EXPECT_TRUE(Declines());
}

TEST_F(NormsTest, StatisticsOfAnotherTensorAreLeftAlone) {
  Output(Map(kMul, {Given({6, 32}), Rstd(Given({6, 32}))}));
  EXPECT_TRUE(Declines());
}

TEST_F(NormsTest, TheNormServesOtherReadersOfRstd) {
  const Tensor x = Given({6, 32});
  const Tensor rstd = Rstd(x);
  Output(Map(kMul, {x, rstd}));
  Output(rstd);
  EXPECT_EQ(Fused(), std::vector{Op::kNorm});
}

TEST_F(NormsTest, ButNotThoseThatRunBeforeIt) {
  const Tensor x = Given({6, 32});
  const Tensor rstd = Rstd(x);
  Output(Negated("early", rstd));
  Output(Map(kMul, {x, rstd}));
  EXPECT_TRUE(Declines());
}

}  // namespace
}  // namespace memplan
