#include <gtest/gtest.h>

#include "planner/transform/fuse/fuse.h"
#include "tests/planner/transform/fuse/fixture.h"

namespace memplan {
namespace {

class ChainsTest : public testing::Test, public Formulas {
 protected:
  using enum fb::Function;

  std::vector<Op> Fused() {
    return OpsOf(FuseAndCompare(FuseChains, graph, 0));
  }
  bool Declines() { return FuseChains(graph, {}).sites.empty(); }
};

TEST_F(ChainsTest, TheTanhFormOfGeluIsOneStep) {
  const Tensor x = Given({4, 32});
  const Tensor half = Map(kMul, {x, 0.5});
  const Tensor cubic = Map(kAdd, {x, Map(kMul, {Map(kPow, {x, 3.0}), 0.044})});
  const Tensor gate = Map(kAdd, {Map(kTanh, {Map(kMul, {cubic, 0.8})}), 1.0});
  Output(Map(kMul, {half, gate}));
  EXPECT_EQ(Fused(), std::vector{Op::kChain});
}

TEST_F(ChainsTest, CastsAndFillsRoundAsTheyDid) {
  const Tensor x = Given({4, 32}, DType::kBF16);
  const Tensor scaled = Map(kMul, {x, Filled({4, 32}, 0.1, DType::kBF16)});
  Output(Cast(Map(kWhere, {Map(kGt, {x, 0.0}), x, scaled}), DType::kF32));
  EXPECT_EQ(Fused(), std::vector{Op::kChain});
}

TEST_F(ChainsTest, StepsMaySeeOneStorageInDifferentShapes) {
  const Tensor sum = Map(kAdd, {Given({2, 3, 8}), Given({2, 1, 8})});
  Output(Map(kExp, {Transpose(Reshape(sum, {6, 8}).value(), 0, 1)}));
  Output(Map(kExp, {Reshape(Map(kSin, {Given({2, 3, 8})}), {48}).value()}));
  EXPECT_EQ(Fused().back(), Op::kChain);
}

TEST_F(ChainsTest, ALongLineBecomesSeveralChains) {
  Tensor x = Given({32});
  for (int i = 0; i < 30; ++i) x = Map(kAdd, {x, 0.1 * i});
  Output(x);
  EXPECT_EQ(Fused(), std::vector(3, Op::kChain));
}

TEST_F(ChainsTest, AResultReadInTwoOrdersStays) {
  const Tensor x = Map(kExp, {Given({8, 8})});
  Output(Map(kAdd, {x, Transpose(x, 0, 1)}));
  EXPECT_TRUE(Declines());
}

TEST_F(ChainsTest, ASmallStepIsNotRepeatedForABroadcast) {
  Output(Map(kMul, {Given({4, 32}), Map(kExp, {Given({32})})}));
  EXPECT_TRUE(Declines());
}

TEST_F(ChainsTest, TwoInputsDoNotWaitWhereOneResultDid) {
  const Tensor sum = Map(kAdd, {Given({4, 32}), Given({4, 32})});
  Output(Map(kMul, {sum, Softmax(Given({4, 32}))}));
  EXPECT_TRUE(Declines());
}

TEST_F(ChainsTest, AnInputThatChangesMeanwhileIsReadInTime) {
  const Tensor x = Given({32});
  const Tensor old = Map(kExp, {x});
  Fill(Slice(x, 0, 0, 4), 1);
  Output(Map(kAdd, {old, x}));
  EXPECT_TRUE(Declines());
}

TEST_F(ChainsTest, WorkDoesNotMoveIntoALoop) {
  const Tensor x = Map(kExp, {Given({32})});
  const Tensor y = New("y", {32});
  Loop(2);
  Apply(kNeg, {x}, y);
  Add(Op::kEnd);
  Output(y);
  EXPECT_TRUE(Declines());
}

}  // namespace
}  // namespace memplan
