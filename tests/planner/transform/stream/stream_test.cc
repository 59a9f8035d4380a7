// What streaming saves, and what the verifier sees of it.
// rewrite_properties_test.cc checks its results.
#include "planner/transform/stream/stream.h"

#include <gmock/gmock.h>

#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/ordering.h"
#include "planner/build/node_writer.h"
#include "planner/build/resize.h"
#include "profiler/verify/verify.h"
#include "schema/rewrites.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int64_t kWidth = 8;

constexpr int64_t RowBytes(int64_t channels) { return channels * kWidth * 4; }

class StreamTest : public testing::Test {
 protected:
  static Tensor ChannelsLast(const Tensor& pixels) {
    return Permute(pixels, {0, 3, 1, 2});
  }

  Tensor Input(int64_t channels, int64_t height) {
    g.entry() = {};
    return ChannelsLast(g.Input("x", {1, height, kWidth, channels}));
  }

  Tensor Image(int64_t channels, int64_t height) {
    return ChannelsLast(
        build.Temporary(DType::kF32, {1, height, kWidth, channels}));
  }

  Tensor Conv(const Tensor& x, int64_t channels, int64_t stride = 1) {
    const Tensor weight =
        g.Stored("w" + std::to_string(g.graph.storages.size()),
                 {channels, x.shape[1], 3, 3}, Space::kWeight);
    Tensor y = Image(channels, DivideUp(x.shape[2], stride));
    build.Conv(x, weight, y,
               {.window = {{}, {stride, 1}, {1, 1}, {1, 1}, {1, 1}}});
    return y;
  }

  Graph Streamed(int64_t goal_bytes = 0, double most_delay = INFINITY) const {
    return Stream(g.graph, {goal_bytes, 4}, kFirmwareCosts, most_delay).graph;
  }

  TestPlan Smallest() const {
    return TestPlan(
        g.graph,
        {.alignment = 4, .target = fb::Target::kCortexM4, .smallest = true});
  }

  TestGraph g;
  NodeWriter build{g.graph, g.entry().nodes};
};

int64_t PeakOf(const Graph& graph) { return PeakBytes(graph, 4); }

size_t StepsOf(const Graph& graph) {
  return graph.entry_points[0].nodes.size();
}

TEST_F(StreamTest, AWideImageTakesOnlyTheRowsOfAWindow) {
  g.Output(Conv(Conv(Input(1, 64), 32), 2));
  const Graph graph = Streamed();
  EXPECT_EQ(PeakOf(graph), 64 * RowBytes(1 + 2) + 3 * RowBytes(32));
  EXPECT_EQ(CountFlops(graph), CountFlops(g.graph));
}

TEST_F(StreamTest, ATallImageTakesNoMoreStepsThanAShortOne) {
  const auto steps = [&](int64_t height) {
    g.Output(Conv(Conv(Conv(Conv(Input(1, height), 64), 64, 2), 64, 2), 1));
    return StepsOf(Streamed(height * RowBytes(2) + 10 * RowBytes(64)));
  };
  EXPECT_LT(steps(64), 80);
  EXPECT_LT(steps(960), 80);
}

TEST_F(StreamTest, ResultsTakeThePlaceOfTheRowsThatAreUsedUp) {
  g.Output(Conv(Conv(Conv(Input(8, 64), 8), 8), 8));
  EXPECT_LE(PeakOf(Streamed()), (64 + 2) * RowBytes(8));
  g.entry().inputs[0].policy = InputPolicy::kPreserve;
  EXPECT_GE(PeakOf(Streamed()), 2 * 64 * RowBytes(8));
  EXPECT_LE(PeakOf(Streamed()), (2 * 64 + 2) * RowBytes(8));
}

TEST_F(StreamTest, AResultTakesThePlaceOfTheFirstOfSeveralPlanes) {
  g.Output(Conv(g.Input("x", {1, 3, 64, kWidth}), 4, /*stride=*/4));
  EXPECT_LE(PeakOf(Streamed()), 64 * RowBytes(3) + 2 * RowBytes(4));
}

TEST_F(StreamTest, ResidualsAndResizesWaitInAFewRows) {
  const Tensor skip = Conv(Input(1, 256), 32);
  const Tensor deep = Conv(Conv(skip, 32, 2), 32);
  AxisPositions along{2};
  for (int i = 0; i < 256; ++i) along.positions.push_back(i * 127.0 / 255);
  const Tensor enlarged = Image(32, 256);
  Interpolate(build, g.graph, deep, {along}, {}, enlarged);
  const Tensor sum = Image(32, 256);
  build.Map(Function::kAdd, {skip, enlarged}, sum);
  g.Output(Conv(sum, 1));
  EXPECT_LE(PeakOf(Streamed()), 256 * RowBytes(2) + 24 * RowBytes(32));
}

TEST_F(StreamTest, ItStopsAtTheGoalAndWithinTheDelay) {
  g.Output(Conv(Conv(Input(1, 64), 32), 2));
  const int64_t whole = PeakOf(g.graph);
  EXPECT_EQ(StepsOf(Streamed(whole)), 2);
  EXPECT_THAT(PeakOf(Streamed(whole / 2)),
              testing::AllOf(testing::Le(whole / 2), testing::Gt(whole / 4)));
  EXPECT_EQ(PeakOf(Streamed(0, 0)), whole);
}

TEST_F(StreamTest, TheRowsBeforeACropTakeNoTimeToSkip) {
  constexpr int64_t kHeight = int64_t{1} << 36;
  g.Output(Conv(Slice(Conv(Input(1, kHeight), 32), 2, kHeight - 8, 8), 1));
  EXPECT_LT(PeakOf(Streamed()), kHeight * RowBytes(2));
}

TEST_F(StreamTest, ThickTurnsDoNotSlideARowAtATime) {
  constexpr int64_t kHeight = 1 << 16;
  const Tensor x = Conv(Input(1, kHeight), 32);
  const Tensor near = Conv(x, 32);
  const Tensor far = Conv(Conv(Conv(x, 32), 32), 32);
  const Tensor sum = Image(32, kHeight);
  build.Map(Function::kAdd, {near, far}, sum);
  g.Output(Conv(sum, 1));
  for (const int64_t channels : {4, 8, 16})
    EXPECT_LT(StepsOf(Streamed(kHeight * RowBytes(channels))), 200);
}

TEST_F(StreamTest, ItsLoopsNestNoDeeperThanAPlanAllows) {
  const Tensor x = Input(1, 64);
  const Tensor y = Image(1, 64);
  for (size_t i = 0; i < kMaxRegionDepth; ++i) g.Loop(1);
  build.Copy(Conv(Conv(x, 32), 1), y);
  for (size_t i = 0; i < kMaxRegionDepth; ++i) g.Add(Op::kEnd);
  g.Output(y);
  for (const Nesting& place : FindNesting(Streamed().entry_points[0].nodes))
    ASSERT_LE(place.depth, kMaxRegionDepth);
}

TEST_F(StreamTest, TheVerifierPassesRowsThatAreMadeBottomUp) {
  const Tensor flipped = Image(2, 64);
  Conv(Conv(Input(1, 64), 32), 2);
  g.entry().nodes.back().operands[ConvOp::kY] = Write(Reverse(flipped, 2));
  g.Output(Conv(Conv(flipped, 32), 1));
  const TestPlan plan(
      g.graph,
      {.alignment = 4, .target = fb::Target::kCustom, .smallest = true});
  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
}

// The steps that move rows, within one buffer or else between two.
std::vector<uint32_t> Moves(const TestPlan& plan, bool slides) {
  const Program program = plan.plan().program(0);
  const Names names(plan.plan(), program);
  std::vector<uint32_t> moves;
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    const auto operands = program.OperandsOf(program.steps[i]);
    if (names.Operator(i) == kRowMoveName &&
        (program.BufferOf(operands[0]) == program.BufferOf(operands[1])) ==
            slides) {
      moves.push_back(i);
    }
  }
  return moves;
}

void ShiftOperand(fb::ProgramT& program, uint32_t step, size_t operand,
                  int64_t elements) {
  fb::Operand& x =
      program.operands[program.steps[step].operands().begin() + operand];
  const fb::View old = program.views[x.view()];
  program.views.emplace_back(old.offset() + elements, old.buffer(), old.dims(),
                             old.terms(), old.rank(), old.dtype());
  x = {static_cast<uint32_t>(program.views.size() - 1), x.version(), x.access(),
       false};
}

TEST_F(StreamTest, TheVerifierFindsEachSlideOfTheWrongRow) {
  g.Output(Conv(Conv(Input(1, 64), 32), 2));
  ASSERT_THAT(Verify(Smallest().plan()), IsEmpty());
  int tried = 0;
  for (const uint32_t step : Moves(Smallest(), /*slides=*/true)) {
    for (const int64_t rows : {-1, 1}) {
      TestPlan plan = Smallest();
      const auto shift = [&](fb::ProgramT& program) {
        ShiftOperand(program, step, CopyOp::kX, rows * 32 * kWidth);
      };
      if (!plan.Edit(shift).ok()) continue;
      ++tried;
      EXPECT_THAT(Verify(plan.plan()), Contains(HasSubstr("reads rows of")));
    }
  }
  EXPECT_GE(tried, 2);
}

TEST_F(StreamTest, TheVerifierFindsAResultThatTakesAPlaceTooSoon) {
  g.Output(Conv(Input(32, 64), 32));
  TestPlan plan = Smallest();
  const std::vector<uint32_t> moves = Moves(plan, /*slides=*/false);
  ASSERT_THAT(moves, testing::Not(IsEmpty()));
  ASSERT_TRUE(plan.Edit([&](fb::ProgramT& program) {
                    ShiftOperand(program, moves.front(), CopyOp::kY,
                                 32 * kWidth);
                  })
                  .ok());
  EXPECT_THAT(Verify(plan.plan()),
              Contains(HasSubstr("its own results have replaced")));
}

}  // namespace
}  // namespace memplan
