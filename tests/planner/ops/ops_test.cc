#include "planner/ops/ops.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>

#include "planner/ops/tiling.h"

namespace memplan {
namespace {

using testing::ElementsAre;

constexpr std::nullopt_t kWhole = std::nullopt;

Node Product(Graph& graph, DType dtype) {
  return {.op = Op::kMatmul,
          .operands = {Read(graph.AddTensor("a", dtype, {8, 6})),
                       Read(graph.AddTensor("b", dtype, {6, 4})),
                       {},
                       Write(graph.AddTensor("y", dtype, {8, 4}))}};
}

TEST(OpsTest, AProductTilesByRowsColumnsAndDepth) {
  Graph graph;
  const std::vector<TileAxis> axes = TileAxes(Product(graph, DType::kF32));

  ASSERT_EQ(axes.size(), 3U);
  EXPECT_THAT(axes[0].of_operand, ElementsAre(0, kWhole, kWhole, 0));
  EXPECT_THAT(axes[1].of_operand, ElementsAre(kWhole, 1, kWhole, 1));
  EXPECT_THAT(axes[2].of_operand, ElementsAre(1, 0, kWhole, kWhole));
  EXPECT_TRUE(axes[2].summed);
}

TEST(OpsTest, SixteenBitSumsAreNotDivided) {
  Graph graph;
  EXPECT_EQ(TileAxes(Product(graph, DType::kBF16)).size(), 2U);
}

TEST(OpsTest, ATileOfGroupsNeedsAllTheirHeads) {
  Graph graph;
  const Tensor queries = graph.AddTensor("q", DType::kF32, {1, 8, 3, 5});

  const Tensor tile =
      NeededTile(queries, 1, {.total = 2, .first = 1, .count = 1});

  EXPECT_EQ(tile, Slice(queries, 1, 4, 4));
}

TEST(OpsTest, AProductNeedsAFeatureOnlyToAccumulate) {
  Graph graph;
  Node product = Product(graph, DType::kF32);
  EXPECT_EQ(FeaturesOf(product), Features::NONE);

  RulesOf(Op::kMatmul).accumulate(product);

  EXPECT_EQ(FeaturesOf(product), Features::kAccumulation);
}

// An older runtime would take a plan with such a step for a damaged one.
TEST(OpsTest, PrimitivesSinceTheFirstReleaseHaveAFeatureBit) {
  bool later = false;
  for (const Op op : fb::EnumValuesOp()) {
    later |= op == Op::kChain;
    EXPECT_TRUE(!later || FeatureOf(op) != Features::NONE) << OpName(op);
  }
}

}  // namespace
}  // namespace memplan
