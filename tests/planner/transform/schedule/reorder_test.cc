#include <gmock/gmock.h>

#include <random>

#include "planner/analysis/footprint.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/versions.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::IsEmpty;

// One element, as often as `count` says.
Tensor FirstOf(const Tensor& x, int64_t count) {
  return *Broadcast(Slice(x, 0, 0, 1), {count});
}

Tensor Resized(TestGraph& b, const Tensor& x, int64_t count) {
  return b.Negated("resized", FirstOf(x, count));
}

int64_t PeakOnceReordered(const TestGraph& b) {
  return PeakBytes(Reorder(b.graph, 4).graph, 4);
}

// Each widens to 100 elements for `depth` steps, and all run in step.
std::vector<Tensor> BranchesInStep(TestGraph& b, const Tensor& x, int count,
                                   int depth) {
  std::vector<Tensor> ends(count, x);
  for (int level = 0; level <= depth; ++level) {
    for (Tensor& end : ends) end = Resized(b, end, level < depth ? 100 : 1);
  }
  return ends;
}

TEST(ReorderTest, FinishesOneBranchBeforeTheNext) {
  for (const auto& [count, depth] : {std::pair(3, 2), {40, 3}, {12, 30}}) {
    TestGraph b;
    const Tensor x = b.Input("x", {1});
    for (const Tensor& y : BranchesInStep(b, x, count, depth)) b.Output(y);
    // Two wide values, and an element of the input or of each other branch.
    EXPECT_EQ(PeakOnceReordered(b), 4 * (200 + count - 1)) << count;
  }
}

TEST(ReorderTest, KeepsAnOrderThatCannotBeBettered) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  b.Output(x);
  for (int i = 0; i < 100; ++i) b.Output(Resized(b, x, 1 + i % 7));
  EXPECT_THAT(Reorder(b.graph, 4).sites, IsEmpty());
}

TEST(ReorderTest, LowersAPeakThatIsNotTheHighest) {
  TestGraph b;
  const Tensor x = Resized(b, Resized(b, b.Input("x", {1}), 1000), 1);
  for (const Tensor& y : BranchesInStep(b, x, 3, 1)) b.Output(y);
  const Graph graph = Reorder(b.graph, 4).graph;
  const std::vector<int64_t> live = LiveBytes(graph, graph.entry_points[0], 4);
  EXPECT_EQ(*std::max_element(live.begin() + 2, live.end()), 4 * 103);
}

TEST(ReorderTest, ReordersABodyAndMovesARegionWhole) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  const Tensor early = Resized(b, x, 50);
  const Tensor rows = b.New("rows", {2, 3});
  const VariableId i = b.Loop(2);
  int64_t column = 0;
  for (const Tensor& y : BranchesInStep(b, x, 3, 1)) {
    b.Copy(y, Slice(Select(rows, 0, i), 0, column++, 1));
  }
  b.Add(Op::kEnd);
  b.Output(rows);
  b.Output(early);
  // The input, the rows, and one branch.
  EXPECT_EQ(PeakOnceReordered(b), 4 * (1 + 6 + 101));
}

// The peak is lowest if the first step, which `make` adds, runs last.
bool FirstStepSinks(const std::function<void(TestGraph&, Tensor, Tensor)>& make,
                    const std::function<void(TestGraph&, Tensor)>& between) {
  TestGraph b;
  const Tensor x = b.Input("x", {1});
  const Tensor early = b.New("early", {50});
  make(b, x, early);
  between(b, x);
  b.Output(Resized(b, Resized(b, x, 100), 1));
  b.Output(early);
  return PeakOnceReordered(b) < 4 * 150;
}

TEST(ReorderTest, RespectsMutationsOpaqueNodesAndEvents) {
  const auto copy = [](TestGraph& b, const Tensor& x, const Tensor& y) {
    b.Copy(FirstOf(x, 50), y);
  };
  const auto opaque = [](TestGraph& b, const Tensor& x, const Tensor& y) {
    b.Add(Op::kOpaque, {Read(x), Write(y)});
  };
  const auto nothing = [](TestGraph&, const Tensor&) {};
  EXPECT_TRUE(FirstStepSinks(copy, nothing));
  EXPECT_TRUE(FirstStepSinks(opaque, nothing));
  EXPECT_FALSE(FirstStepSinks(
      copy, [](TestGraph& b, const Tensor& x) { b.Fill(x, 1); }));
  EXPECT_FALSE(
      FirstStepSinks(copy, [](TestGraph& b, const Tensor&) { b.Record(0); }));
  EXPECT_FALSE(
      FirstStepSinks(copy, [](TestGraph& b, const Tensor&) { b.stream = 1; }));
}

TEST(ReorderTest, OpaqueNodesKeepTheirOrder) {
  TestGraph b;
  const Tensor early = b.New("early", {50});
  const Tensor wide = b.New("wide", {100});
  b.Add(Op::kOpaque, {Write(early)});
  b.Add(Op::kOpaque, {Write(wide)});
  b.Output(Resized(b, wide, 1));
  b.Output(early);
  EXPECT_THAT(Reorder(b.graph, 4).sites, IsEmpty());
}

TEST(ReorderTest, AReadStaysBeforeAWriteThroughAPossibleView) {
  for (const bool may_alias : {false, true}) {
    TestGraph b;
    const Tensor x = b.Input("x", {1});
    const Tensor view = b.New("view", {1});
    for (Operand& operand :
         b.Add(Op::kOpaque, {Read(x), Write(view)}).operands) {
      operand.may_alias = may_alias;
    }
    b.Output(Resized(b, x, 50));
    b.Fill(view, 1);
    b.Output(Resized(b, Resized(b, view, 100), 1));
    EXPECT_EQ(PeakOnceReordered(b) < 4 * 150, !may_alias);
  }
}

// Node i writes storage i + 1, some of them in place.
Graph RandomSums(uint32_t seed, int count) {
  std::mt19937 random(seed);
  TestGraph b;
  std::vector<Tensor> values = {b.Input("x", {4})};
  for (int i = 0; i < count; ++i) {
    const Tensor left = values[random() % values.size()];
    const Tensor right = values[random() % values.size()];
    const bool same = random() % 3 == 0;
    const int64_t size = same ? left.shape[0] : 2 + random() % 30;
    values.push_back(b.New("sum", {size}));
    b.Apply(Function::kAdd,
            {same ? left : FirstOf(left, size),
             random() % 2 == 0 ? FirstOf(left, size) : FirstOf(right, size)},
            values.back());
    if (i == count - 1 || random() % 5 == 0) b.Output(values.back());
  }
  return b.graph;
}

// Over every way to continue the nodes that `graph` has with those `left`.
int64_t LowestPeakOfAll(Graph& graph, const std::vector<Node>& left) {
  if (left.empty()) return PeakBytes(graph, 4);
  int64_t lowest = INT64_MAX;
  for (size_t i = 0; i < left.size(); ++i) {
    const auto feeds = [&](const Node& other) {
      const StorageId made = other.operands[2].tensor.storage;
      return made == left[i].operands[0].tensor.storage ||
             made == left[i].operands[1].tensor.storage;
    };
    if (std::ranges::any_of(left, feeds)) continue;
    std::vector<Node> rest = left;
    rest.erase(rest.begin() + i);
    graph.entry_points[0].nodes.push_back(left[i]);
    lowest = std::min(lowest, LowestPeakOfAll(graph, rest));
    graph.entry_points[0].nodes.pop_back();
  }
  return lowest;
}

TEST(ReorderTest, MatchesBruteForceOnSmallGraphs) {
  int lowered = 0;
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Graph graph = RandomSums(seed, 6 + seed % 3);
    const int64_t ours = PeakBytes(Reorder(graph, 4).graph, 4);
    lowered += ours < PeakBytes(graph, 4);
    const auto nodes = std::exchange(graph.entry_points[0].nodes, {});
    ASSERT_EQ(ours, LowestPeakOfAll(graph, nodes)) << seed;
  }
  EXPECT_GT(lowered, 30);
}

TEST(ReorderTest, LowersLargeGraphs) {
  for (uint32_t seed = 0; seed < 3; ++seed) {
    const Graph graph = RandomSums(seed, 500);
    const Graph reordered = Reorder(NumberVersions(graph), 4).graph;
    EXPECT_LT(PeakBytes(reordered, 4), PeakBytes(graph, 4));
    const TestPlan plan(Job{{reordered}, std::vector<Rank>(1)},
                        {.as_given = true, .algorithm = Algorithm::kNone});
    EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  }
}

TEST(ReorderTest, StreamsStayFreeOfRaces) {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    const Graph graph =
        Reorder(NumberVersions(MakeTwoStreamGraph(seed)), 4).graph;
    const TestPlan plan(Job{{graph}, std::vector<Rank>(1)},
                        {.as_given = true, .algorithm = Algorithm::kGreedy});
    ASSERT_THAT(Verify(plan.plan()), IsEmpty()) << seed;
  }
}

}  // namespace
}  // namespace memplan
