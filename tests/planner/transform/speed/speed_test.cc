// What the rewrites for speed leave alone, and what ties a plan to its weights.
// rewrite_properties_test.cc checks their results.
#include "planner/transform/speed/speed.h"

#include <gmock/gmock.h>

#include "planner/analysis/footprint.h"
#include "planner/build/node_writer.h"
#include "planner/transform/stream/stream.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class SpeedTest : public testing::Test {
 protected:
  Tensor Weight(const Dims& shape, DType dtype = DType::kF32) {
    const std::string name = "w" + std::to_string(g.graph.storages.size());
    if (dtype == DType::kF32) return g.Stored(name, shape, Space::kWeight);
    return g.graph.AddTensor(name, dtype, shape, Space::kWeight);
  }

  // It keeps the image's size.
  Tensor Conv(const Tensor& x, const Tensor& weight) {
    Dims shape = x.shape;
    shape[1] = weight.shape[0];
    const std::vector<int64_t> pads(2, weight.shape[2] / 2);
    Tensor y = build.Temporary(x.dtype, shape);
    build.Conv(x, weight, y,
               {.window = {{}, {1, 1}, {1, 1}, pads, pads},
                .groups = x.shape[1] / weight.shape[1]});
    return y;
  }

  Tensor BatchNorm(const Tensor& x, double epsilon = 1e-5) {
    Tensor y = build.Temporary(x.dtype, x.shape);
    build.BatchNorm(x, y,
                    {.running_mean = Weight({x.shape[1]}, x.dtype),
                     .running_variance = Weight({x.shape[1]}, x.dtype),
                     .epsilon = epsilon});
    return y;
  }

  Tensor Relu(const Tensor& x) {
    return build.Apply(Function::kRelu, {x}, x.dtype);
  }

  static std::vector<Op> OpsOf(const Graph& graph) {
    std::vector<Op> ops;
    for (const Node& node : graph.entry_points[0].nodes) ops.push_back(node.op);
    return ops;
  }

  TestGraph g;
  NodeWriter build{g.graph, g.entry().nodes};
};

TEST_F(SpeedTest, ABatchNormAfterASharedWeightBecomesAMultiplyAdd) {
  const Tensor weight = Weight({8, 8, 1, 1});
  g.Output(BatchNorm(Conv(Conv(g.Input("x", {1, 8, 4, 4}), weight), weight)));
  EXPECT_THAT(OpsOf(FoldScales(g.graph).graph),
              ElementsAre(Op::kConv, Op::kConv, Op::kElementwise));
}

TEST_F(SpeedTest, NoScaleGoesIntoAFloat16Weight) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    g.Output(BatchNorm(
        Conv(g.Input("x", {1, 8, 4, 4}, dtype), Weight({8, 8, 1, 1}, dtype))));
  }
  EXPECT_THAT(OpsOf(FoldScales(g.graph).graph),
              ElementsAre(Op::kConv, Op::kBatchNorm, Op::kConv));
}

TEST_F(SpeedTest, ABatchNormWithoutAnEpsilonStays) {
  g.Output(
      BatchNorm(Conv(g.Input("x", {1, 8, 4, 4}), Weight({8, 8, 1, 1})), 0));
  EXPECT_THAT(FoldScales(g.graph).sites, IsEmpty());
}

TEST_F(SpeedTest, OnlyAWholeWeightThatIsFreedIsFolded) {
  const Tensor x = g.Input("x", {4});
  const Tensor tied = Weight({4});
  g.Output(tied);
  for (const Tensor& weight :
       {tied, Slice(Weight({8}), 0, 0, 4), Weight({4})}) {
    g.Output(build.Apply(Function::kAdd, {x, Relu(weight)}, x.dtype));
  }
  EXPECT_THAT(FoldConstants(g.graph).sites, SizeIs(1));
}

TEST_F(SpeedTest, APortKeepsItsLayoutAndTheStepBeforeItStaysInPlace) {
  const Tensor hidden =
      Relu(Conv(g.Input("x", {1, 2, 4, 4}), Weight({8, 2, 1, 1})));
  g.Output(Relu(Conv(hidden, Weight({64, 8, 1, 1}))));
  const Graph graph = PutChannelsLast(g.graph, 4).graph;
  const Node& last_conv = graph.entry_points[0].nodes[2];
  EXPECT_EQ(last_conv.tensor(ConvOp::kX).strides[1], 1);
  EXPECT_EQ(last_conv.tensor(ConvOp::kY).strides[1], 16);
  EXPECT_EQ(PeakBytes(graph, 4), PeakBytes(g.graph, 4));
}

TEST_F(SpeedTest, ChannelsStayLastThroughPatchesAndIntoANorm) {
  const Tensor image = Conv(g.Input("x", {1, 2, 4, 4}), Weight({8, 2, 1, 1}));
  const Tensor patches = g.New("patches", {16, 2, 2, 2});
  build.Copy(Transpose(ViewAs(image, patches.shape), 1, 2), patches);
  const Tensor y = g.New("y", {4, 4, 8});
  build.Norm(Transpose(ViewAs(patches, {8, 4, 4}), 0, 2), y, {});
  g.Output(y);
  const Graph graph = PutChannelsLast(g.graph, 4).graph;
  const std::vector<Node>& nodes = graph.entry_points[0].nodes;
  EXPECT_EQ(nodes[0].tensor(ConvOp::kY).strides[1], 1);
  EXPECT_THAT(nodes[1].tensor(CopyOp::kX).shape, ElementsAre(8, 2, 2, 2, 2));
  EXPECT_THAT(nodes[1].tensor(CopyOp::kX).strides,
              ElementsAre(1, 64, 16, 32, 8));
  EXPECT_THAT(nodes[1].tensor(CopyOp::kY).strides,
              ElementsAre(1, 64, 32, 16, 8));
  EXPECT_THAT(nodes[2].tensor(NormOp::kX).strides, ElementsAre(8, 32, 1));
}

TEST_F(SpeedTest, ABatchNormMayHaveOneVarianceForAllChannels) {
  const Tensor y = g.New("y", {2, 4});
  build.BatchNorm(g.Input("x", y.shape), y,
                  {.weight = Weight({4}),
                   .running_mean = Weight({4}),
                   .running_variance = BroadcastTo(Weight({1}), {4}),
                   .epsilon = 1e-5});
  g.Output(y);
  EXPECT_THAT(OpsOf(FoldScales(g.graph).graph), ElementsAre(Op::kElementwise));
}

TEST_F(SpeedTest, AResidualBlockEndsInOneStepThatRunsInPlace) {
  const Tensor x = g.Input("x", {1, 8, 4, 4});
  const Tensor y = Conv(Conv(x, Weight({2, 8, 1, 1})), Weight({8, 2, 1, 1}));
  g.Output(Relu(build.Apply(Function::kAdd, {y, x}, x.dtype)));
  const TestPlan plan(g.graph);
  EXPECT_THAT(plan.plan().program(0).steps, SizeIs(2));
  EXPECT_EQ(plan.arena_bytes(), (8 + 2) * 64);
  const TestPlan budgeted(g.graph, {.arena_budget = plan.arena_bytes()});
  EXPECT_THAT(budgeted.plan().program(0).steps, SizeIs(2));
  const TestPlan for_gpu(g.graph, {.target = fb::Target::kCuda});
  EXPECT_EQ(for_gpu.plan().root().features() &
                (Features::kEpilogues | Features::kPackedWeights),
            Features::NONE);
}

TEST_F(SpeedTest, AGeluThatIsWrittenOutBecomesOneLink) {
  for (const double cubic : {0.044715, 0.0447}) {
    const Pointwise x = Conv(g.Input("x", {1, 2, 4, 4}), Weight({2, 2, 1, 1}));
    const Pointwise inner = x + cubic * Pointwise(Function::kPow, {x, 3});
    const Pointwise tanh(Function::kTanh, {0.7978845608 * inner});
    const Tensor y = g.New("y", {1, 2, 4, 4});
    (0.5 * x * (1 + tanh)).Store(build, y);
    g.Output(y);
  }
  const Graph graph = FuseEpilogues(g.graph, 4, false).graph;
  const std::vector<Node>& nodes = graph.entry_points[0].nodes;
  ASSERT_THAT(nodes, SizeIs(2));
  ASSERT_THAT(nodes[0].attributes.links, SizeIs(1));
  EXPECT_EQ(nodes[0].attributes.links[0].function(), Function::kGeluTanh);
  EXPECT_THAT(nodes[1].attributes.links, SizeIs(8));
}

TEST_F(SpeedTest, AResidualAfterAnActivationStaysOutOfTheSum) {
  const Tensor x = g.Input("x", {1, 2, 4, 4});
  const Tensor y = build.Apply(Function::kSilu, {Conv(x, Weight({2, 2, 3, 3}))},
                               DType::kF32);
  g.Output(build.Apply(Function::kAdd, {x, y}, DType::kF32));
  const auto [once, sites] = FuseEpilogues(g.graph, 4, /*only_bias=*/false);
  EXPECT_THAT(sites, SizeIs(1));
  EXPECT_THAT(FuseEpilogues(once, 4, /*only_bias=*/false).sites, IsEmpty());
}

TEST_F(SpeedTest, ATallImageTakesNoMoreStripedStepsThanAShortOne) {
  const auto striped_steps = [&](int64_t height) {
    g.entry().nodes.clear();
    const Tensor wide =
        Conv(g.Input("x", {3, 2, height, 4}), Weight({16, 2, 1, 1}));
    g.Output(Conv(Conv(wide, Weight({16, 1, 3, 3})), Weight({2, 16, 1, 1})));
    const auto [graph, sites] = Stripe(g.graph, 4, {1, 2048, 1});
    EXPECT_THAT(sites, SizeIs(1));
    return OpsOf(graph).size();
  };
  EXPECT_EQ(striped_steps(32), striped_steps(320));
}

TEST_F(SpeedTest, APlanRefusesWeightsThatWereFoldedOrPackedAnotherWay) {
  const Tensor weight = Weight({4, 4});
  const Tensor y = g.New("y", {4, 4});
  build.Matmul(g.Input("x", {4, 4}), weight, y);
  g.Output(BatchNorm(y));
  const auto digest = [&] {
    return TestPlan(g.graph).plan().root().weights()->layout_digest();
  };
  const uint64_t first = digest();
  g.entry().nodes[1].attributes.epsilon = 0.5;
  EXPECT_NE(digest(), first);
  g.entry().nodes[1].attributes.epsilon = 0;
  const uint64_t unfolded = digest();
  g.entry().nodes[0].operands[MatmulOp::kB].tensor = Transpose(weight, 0, 1);
  EXPECT_NE(digest(), unfolded);
}

TEST_F(SpeedTest, PlansOfTwoSizesHaveOneWeightsFile) {
  const auto weights_file = [&](int64_t batch) {
    g.graph.storages.clear();
    g.entry() = {};
    g.Output(BatchNorm(
        Conv(g.Input("x", {batch, 8, batch, 4}), Weight({8, 8, 3, 3}))));
    return TestPlan(g.graph).weights_file();
  };
  EXPECT_EQ(weights_file(1), weights_file(5));
}

TEST_F(SpeedTest, WinogradIsKeptFromSumsThatARootWouldMagnify) {
  const Tensor weight = Weight({8, 8, 3, 3});
  const Tensor layer = Relu(Conv(g.Input("x", {1, 8, 6, 6}), weight));
  const Tensor blurred = Conv(Conv(layer, weight), weight);
  const Tensor root =
      build.Apply(Function::kSqrt, {Relu(blurred)}, DType::kF32);
  g.Output(Conv(root, weight));
  const Graph allowed = AllowWinograd(g.graph).graph;
  std::vector<bool> flags;
  for (const Node& node : allowed.entry_points[0].nodes) {
    if (node.op == Op::kConv) flags.push_back(node.attributes.winograd);
  }
  EXPECT_THAT(flags, ElementsAre(true, false, false, true));
}

TEST_F(SpeedTest, ACapacityIsMetWithoutWinogradBeforeAnythingIsTiled) {
  // Only the middle one has both its images channels-last.
  Tensor x = g.Input("x", {1, 64, 32, 32});
  for (int i = 0; i < 3; ++i) x = Conv(x, Weight({64, 64, 3, 3}));
  g.Output(x);
  const auto required_bytes = [](const TestPlan& plan) {
    return plan.arena_bytes() + plan.table().weight_bytes() +
           plan.table().workspace_bytes();
  };
  const int64_t capacity = required_bytes(TestPlan(g.graph));
  const TestPlan tight(g.graph, {.capacity = capacity - 1});
  EXPECT_LT(required_bytes(tight), capacity);
  EXPECT_THAT(tight.plan().program(0).steps, SizeIs(3));
}

}  // namespace
}  // namespace memplan
