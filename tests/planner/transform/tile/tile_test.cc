#include "planner/transform/tile/tile.h"

#include <gmock/gmock.h>

#include <cmath>

#include "planner/analysis/footprint.h"
#include "profiler/verify/verify.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::IsEmpty;

class TileTest : public testing::Test {
 protected:
  Tensor Input(const Dims& shape) {
    Floats values(ElementCount(shape));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>((i * i / 3 + inputs_.size()) % 13) - 6;
    }
    inputs_.push_back(ToArray(values, shape));
    return b_.Input("x" + std::to_string(inputs_.size()), shape);
  }

  Tensor New(const Dims& shape) {
    return b_.New("t" + std::to_string(b_.graph.storages.size()), shape);
  }

  Tensor Weight(const Dims& shape) {
    return b_.Stored("w" + std::to_string(b_.graph.storages.size()), shape,
                     Space::kWeight);
  }

  Tensor Map(Function function, const std::vector<Tensor>& arguments) {
    Tensor y = New(arguments[0].shape);
    b_.Apply(function, arguments, y);
    return y;
  }

  Tensor Product(const Tensor& a, const Tensor& b, Operand bias = {}) {
    Tensor y = New({a.shape[0], b.shape[1]});
    b_.Add(Op::kMatmul, {Read(a), Read(b), std::move(bias), Write(y)});
    return y;
  }

  Tensor Conv(const Tensor& x, int64_t channels, int64_t window,
              int64_t groups) {
    Tensor y = New({1, channels, x.shape[2] - window + 1});
    const Tensor weight = Weight({channels, x.shape[1] / groups, window});
    Attributes& attributes =
        b_.Add(Op::kConv,
               {Read(x), Read(weight), Read(Weight({channels})), Write(y)})
            .attributes;
    attributes.strides = attributes.dilations = {1};
    attributes.pads_before = attributes.pads_after = {0};
    attributes.groups = groups;
    return y;
  }

  // Rows of 4 widen to 64 and narrow again.
  Tensor Mlp(const Tensor& x) {
    const Tensor wide = Map(Function::kAbs, {Product(x, Weight({4, 64}))});
    return Product(wide, Weight({64, 4}));
  }

  // Returns the tiled peak, having checked that the outputs are the same.
  int64_t TileTo(int64_t bytes, Grain grain = Grain::kEfficient) {
    tiled_ = Tile(b_.graph, {bytes, 4}, grain).graph;
    const PlanOptions options{.as_given = true, .alignment = 4};
    const TestPlan before(b_.graph, options);
    const TestPlan after(tiled_, options);
    EXPECT_THAT(Verify(after.plan()), IsEmpty());
    EXPECT_THAT(after.Measure(inputs_).findings, IsEmpty());
    const std::vector<Floats> wanted = Invoke(*before.Load(), inputs_);
    const std::vector<Floats> got = Invoke(*after.Load(), inputs_);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const float scale = std::abs(std::ranges::max(
          wanted[i], {}, [](float value) { return std::abs(value); }));
      EXPECT_GT(scale, 0);
      EXPECT_THAT(got[i], testing::Pointwise(testing::FloatNear(1e-5F * scale),
                                             wanted[i]));
    }
    return PeakBytes(tiled_, 4);
  }

  int64_t Count(Op op) const {
    return std::ranges::count(tiled_.entry_points[0].nodes, op, &Node::op);
  }

  TestGraph b_;
  std::vector<Array> inputs_;
  Graph tiled_;
};

TEST_F(TileTest, LeavesAGraphThatFits) {
  b_.Output(Mlp(Input({512, 4})));
  EXPECT_THAT(Tile(b_.graph, {PeakBytes(b_.graph, 4), 4}).sites, IsEmpty());
}

TEST_F(TileTest, TakesNoMoreSlicesThanTheGoalNeeds) {
  b_.Output(Mlp(Input({1024, 4})));
  // The result takes the input's place, beside half of the wide rows.
  constexpr int64_t kGoal = 1024 * 4 * 4 + 512 * 64 * 4;
  EXPECT_EQ(TileTo(kGoal), kGoal);
  EXPECT_EQ(Count(Op::kMatmul), 2);
  EXPECT_EQ(tiled_.variables.at(0).count, 2);
}

TEST_F(TileTest, ExpertsTakeTheirTokensASliceAtATime) {
  const Tensor x = Input({256, 1, 4});
  const Tensor choices = b_.New("choices", {256, 2}, DType::kI64);
  b_.Copy(Input(choices.shape), choices);
  const auto routed = [&](const Tensor& rows, int64_t width) {
    Tensor y = New({256, 2, width});
    b_.Add(Op::kRoutedMatmul,
           {Read(rows), Read(Weight({5, rows.shape[2], width})), Read(choices),
            Read(Weight({5, width})), Write(y)});
    return y;
  };
  const Tensor wide = routed(*Broadcast(x, {256, 2, 4}), 63);
  b_.Output(routed(Map(Function::kAbs, {wide}), 4));
  EXPECT_LT(TileTo(0, Grain::kAny), PeakBytes(b_.graph, 4) / 6);
}

TEST_F(TileTest, APrimeNumberOfRowsGetsARemainder) {
  b_.Output(Mlp(Input({1021, 4})));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 4);
  EXPECT_EQ(Count(Op::kMatmul), 4);
}

TEST_F(TileTest, ThinSlicesAreOnlyTakenWhenAskedFor) {
  b_.Output(Mlp(Input({512, 4})));
  EXPECT_EQ(TileTo(0), (512 * 4 + 128 * 64) * 4);
  EXPECT_EQ(TileTo(0, Grain::kAny), (512 * 4 + 64) * 4);
}

TEST_F(TileTest, APreservedInputIsNotTakenOver) {
  b_.Output(Mlp(Input({512, 4})));
  b_.entry().inputs[0].operand.access = Access::kUpdate;
  EXPECT_EQ(TileTo(0), (2 * 512 * 4 + 128 * 64) * 4);
}

TEST_F(TileTest, RowsOfABatchFollowTheSequenceOfItsOtherViews) {
  const Tensor x = Input({3, 256, 4});
  const Tensor position = *Broadcast(Input({256, 1}), {3, 256, 64});
  const Tensor wide = Product(*Reshape(x, {768, 4}), Weight({4, 64}));
  const Tensor placed =
      Map(Function::kMul, {*Reshape(wide, {3, 256, 64}), position});
  const Tensor y = Product(*Reshape(placed, {768, 64}), Weight({64, 4}));
  b_.Output(Map(Function::kAdd, {*Reshape(y, {3, 256, 4}), x}));
  EXPECT_LT(TileTo(0, Grain::kAny), PeakBytes(b_.graph, 4) / 10);
}

TEST_F(TileTest, SumsOverTheRowsJoinTheLoop) {
  const Tensor x = Input({1021, 4});
  const Tensor wide = Product(x, Weight({4, 64}));
  const Tensor column_sums = New({64});
  b_.Add(Op::kReduce, {Read(Transpose(wide, 0, 1)), Write(column_sums)});
  b_.Output(column_sums);
  b_.Output(Product(Transpose(wide, 0, 1), x, Read(Weight({64, 4}))));
  b_.entry().nodes.back().attributes.beta = -2;
  b_.Output(Product(wide, Weight({64, 4})));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 4);
}

TEST_F(TileTest, AnInvertedBottleneckRunsByChannels) {
  const Tensor wide = Conv(Input({1, 4, 100}), 64, 3, 1);
  b_.Output(Conv(Map(Function::kAbs, {Conv(wide, 64, 3, 64)}), 4, 3, 1));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 2);
}

TEST_F(TileTest, CausalGroupedAttentionRunsByHeads) {
  const Tensor keys = Input({1, 4, 8, 4});
  const Tensor q =
      Map(Function::kNeg, {*Broadcast(Input({8, 1, 1}), {1, 8, 8, 4})});
  const Tensor y = New({1, 8, 8, 4});
  b_.Add(Op::kAttention, {Read(q), Read(keys), Read(keys), {}, Write(y), {}})
      .attributes.causal = true;
  const Tensor sums = New({1, 8, 8});
  b_.Add(Op::kReduce, {Read(y), Write(sums)});
  b_.Output(sums);
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) * 2 / 3);
}

TEST_F(TileTest, ABatchOfTwoDoesNotLimitItsRowsToTwoSlices) {
  const Tensor wide = Product(Input({1022, 4}), Weight({4, 64}));
  const Tensor kept = Map(Function::kAbs, {*Reshape(wide, {2, 511, 64})});
  b_.Output(Product(*Reshape(kept, {1022, 64}), Weight({64, 4})));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 4);
}

TEST_F(TileTest, NorDoesASmallStepThatCanOnlyBeCutByBatch) {
  const Tensor wide = Product(Input({1022, 4}), Weight({4, 128}));
  const Tensor labels =
      Map(Function::kNeg, {Slice(Input({2, 512}), 1, 1, 511)});
  const Tensor each = *Broadcast(*Reshape(labels, {1022, 1}), wide.shape);
  b_.Output(Product(Map(Function::kMul, {wide, each}), Weight({128, 4})));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 4);
}

TEST_F(TileTest, AValueThatIsAlsoReadTransposedStaysWhole) {
  const Tensor square = Product(Input({64, 4}), Weight({4, 64}));
  const Tensor both = Map(Function::kSub, {square, Transpose(square, 0, 1)});
  b_.Output(Product(both, Weight({64, 4})));
  const int64_t peak_bytes = TileTo(0);
  EXPECT_GT(peak_bytes, 64 * 64 * 4);
  EXPECT_LT(peak_bytes, 2 * 64 * 64 * 4);
}

TEST_F(TileTest, ARowThatEverySliceReadsIsNotOverwritten) {
  const Tensor x = Input({512, 4});
  const Tensor first_row = *Broadcast(Slice(x, 0, 0, 1), x.shape);
  b_.Output(Map(Function::kAdd, {Mlp(x), first_row}));
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 2);
}

TEST_F(TileTest, AResidualAddedInPlaceStillTakesItsInputsPlace) {
  const Tensor x = Input({512, 4});
  const Tensor y = Mlp(x);
  b_.Apply(Function::kAdd, {y, x}, y);
  b_.Output(y);
  const TestPlan given(b_.graph, {.as_given = true});
  const TestPlan smallest(b_.graph, {.smallest = true});
  EXPECT_EQ(smallest.arena_bytes(), (512 * 4 + 128 * 64) * 4);
  EXPECT_EQ(Invoke(*smallest.Load(), inputs_), Invoke(*given.Load(), inputs_));
}

TEST_F(TileTest, TilesInsideALoopOfTheModel) {
  const Tensor x = Input({512, 4});
  b_.Loop(2);
  b_.Apply(Function::kSin, {Map(Function::kSign, {Mlp(x)})}, x);
  b_.Add(Op::kEnd);
  b_.Output(x);
  EXPECT_LT(TileTo(0), PeakBytes(b_.graph, 4) / 2);
  EXPECT_EQ(Count(Op::kLoop), 2);
}

}  // namespace
}  // namespace memplan
