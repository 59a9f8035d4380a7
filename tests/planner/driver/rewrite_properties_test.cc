// Every transform for memory or speed, alone and together, on random models.

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <functional>
#include <map>

#include "planner/analysis/footprint.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/recompute/recompute.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/simplify/simplify.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/stream/stream.h"
#include "planner/transform/tile/tile.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using Kind = fb::RewriteKind;

constexpr int64_t kWordAlignment = 4;
constexpr Goal kAllItCan = {0, kWordAlignment};
// A better placement would show nothing more here.
const PlanOptions kQuickly = {.algorithm = Algorithm::kGreedy,
                              .alignment = kWordAlignment};

bool KeepsRounding(Kind kind) {
  return kind <= Kind::kReordering || kind == Kind::kRecomputation;
}

// No transform touches a graph that is numbered already.
TestPlan PlanAsItIs(Graph numbered, Algorithm algorithm) {
  return {
      Job{{DropUnusedStorages(std::move(numbered))}, std::vector<Rank>(1)},
      {.as_given = true, .algorithm = algorithm, .alignment = kWordAlignment}};
}

// Errors are relative to the largest value, since sums cancel.
void ExpectClose(const Floats& ours, const Floats& expected) {
  ASSERT_EQ(ours.size(), expected.size());
  float largest = 1;
  for (const float x : expected) {
    if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
  }
  for (size_t i = 0; i < ours.size(); ++i) {
    if (ours[i] == expected[i]) continue;
    ASSERT_NEAR(ours[i], expected[i], 1e-3 * largest) << "element " << i;
  }
}

// A random model, and what it gives untransformed with nothing shared.
class Specimen {
 public:
  explicit Specimen(RandomGraph model) : model_(std::move(model)) {
    const TestPlan unshared =
        PlanAsItIs(NumberVersions(model_.graph), Algorithm::kNone);
    const auto session = unshared.Load();
    // The second call shows the state that the first one left.
    for (auto& outputs : calls_) outputs = Invoke(*session, model_.inputs);
  }

  const Graph& graph() const { return model_.graph; }

  void Check(const TestPlan& plan, bool exactly) const {
    ASSERT_THAT(Verify(plan.plan()), testing::IsEmpty());
    const auto session = plan.Load();
    for (const std::vector<Floats>& expected : calls_) {
      const std::vector<Floats> ours = Invoke(*session, model_.inputs);
      ASSERT_EQ(ours.size(), expected.size());
      for (size_t i = 0; i < ours.size(); ++i) {
        SCOPED_TRACE("output " + std::to_string(i));
        if (exactly) {
          ASSERT_EQ(ours[i], expected[i]);
        }
        ASSERT_NO_FATAL_FAILURE(ExpectClose(ours[i], expected[i]));
      }
    }
    const Profile profile = plan.Measure(model_.inputs);
    ASSERT_THAT(profile.findings, testing::IsEmpty());
    ASSERT_LE(profile.measured_bytes, plan.arena_bytes());
    ASSERT_LE(profile.measured_live_bytes, plan.table().lower_bound_bytes());
  }

 private:
  RandomGraph model_;
  std::array<std::vector<Floats>, 2> calls_;
};

struct Transform {
  const char* name;
  Kind kind;
  std::function<Rewritten(Graph)> apply;
  // Of the seeds, on how many it must change something.
  int least_fired;
  bool after_versions = false;
  RandomGraph (*make)(uint32_t seed) = MakeRandomModel;
};

constexpr uint32_t kSeedsAlone = 60;

// Small enough for the networks to be striped.
constexpr StripeSizes kTinyStripes = {1, 6000, 1};

Graph WithEpilogues(Graph graph) {
  graph = FoldScales(SplitOverwrites(FoldPads(std::move(graph)).graph)).graph;
  graph = FuseChains(std::move(graph), kAllItCan).graph;
  return FuseEpilogues(std::move(graph), kWordAlignment, false).graph;
}

RandomGraph MakeFusedNetwork(uint32_t seed) {
  RandomGraph network = MakeRandomNetwork(seed);
  network.graph = WithEpilogues(std::move(network.graph));
  return network;
}

// With its concatenations in place, and channels last where they can be.
RandomGraph MakeLaidOutNetwork(uint32_t seed) {
  RandomGraph network = MakeTallNetwork(seed);
  Graph& graph = network.graph;
  graph = ElideConcats(std::move(graph), kWordAlignment).graph;
  graph = PutChannelsLast(std::move(graph), kWordAlignment).graph;
  graph = WithEpilogues(std::move(graph));
  return network;
}

RandomGraph MakeTiledNetwork(uint32_t seed) {
  RandomGraph network = MakeLaidOutNetwork(seed);
  network.graph = Tile(network.graph, kAllItCan, Grain::kAny).graph;
  return network;
}

Rewritten StreamThinly(const Graph& graph) {
  return Stream(graph, kAllItCan, kFirmwareCosts, INFINITY);
}

const Transform kTransforms[] = {
    {"RemoveDeadCode", Kind::kDeadCode, RemoveDeadCode, 50},
    {"ElideCopies", Kind::kCopyElision,
     [](Graph g) { return ElideCopies(std::move(g), kWordAlignment); }, 30},
    {"ElideConcats", Kind::kConcatElision,
     [](Graph g) { return ElideConcats(std::move(g), kWordAlignment); }, 10},
    {"RunInPlace", Kind::kInPlace, RunInPlace, 50, true},
    {"FuseAttention", Kind::kAttentionFusion,
     [](Graph g) { return FuseAttention(std::move(g), kAllItCan); }, 5},
    {"FuseNorms", Kind::kNormFusion,
     [](Graph g) { return FuseNorms(std::move(g), kAllItCan); }, 5},
    {"FuseChains", Kind::kChainFusion,
     [](Graph g) { return FuseChains(std::move(g), kAllItCan); }, 15},
    {"Recompute", Kind::kRecomputation,
     [](Graph g) { return Recompute(std::move(g), kAllItCan, 1e9); }, 10},
    {"Reorder", Kind::kReordering,
     [](Graph g) { return Reorder(std::move(g), kWordAlignment); }, 15},
    {"ReorderWithVersions", Kind::kReordering,
     [](Graph g) { return Reorder(std::move(g), kWordAlignment); }, 15, true},
    {"Tile", Kind::kTiling, [](const Graph& g) { return Tile(g, kAllItCan); },
     30},
    {"TileThinly", Kind::kTiling,
     [](const Graph& g) { return Tile(g, kAllItCan, Grain::kAny); }, 30},
    {"FoldPads", Kind::kPadFolding, FoldPads, 10, false, MakeRandomNetwork},
    {"FoldConstants", Kind::kConstantFolding, FoldConstants, 10, false,
     MakeRandomNetwork},
    {"FoldScales", Kind::kScaleFolding, FoldScales, 30, false,
     MakeRandomNetwork},
    {"PutChannelsLast", Kind::kChannelsLast,
     [](Graph g) { return PutChannelsLast(std::move(g), kWordAlignment); }, 30,
     false, MakeRandomNetwork},
    {"FuseEpilogues", Kind::kEpilogueFusion,
     [](Graph g) { return FuseEpilogues(std::move(g), kWordAlignment, false); },
     30, false, MakeRandomNetwork},
    {"Stripe", Kind::kStriping,
     [](Graph g) { return Stripe(std::move(g), kWordAlignment, kTinyStripes); },
     10, false, MakeFusedNetwork},
    {"Stream", Kind::kStreaming, StreamThinly, 50, false, MakeTallNetwork},
    {"StreamAwkward", Kind::kStreaming, StreamThinly, 30, false,
     MakeAwkwardNetwork},
    {"StreamLaidOut", Kind::kStreaming, StreamThinly, 50, false,
     MakeLaidOutNetwork},
    {"StreamThickly", Kind::kStreaming,
     [](const Graph& g) { return Stream(g, kAllItCan, {100, 0, 0}, 0.05); }, 30,
     false, MakeLaidOutNetwork},
    {"StreamAfterTiling", Kind::kStreaming, StreamThinly, 20, false,
     MakeTiledNetwork},
    {"TileEpilogues", Kind::kTiling,
     [](const Graph& g) { return Tile(g, kAllItCan, Grain::kAny); }, 20, false,
     MakeLaidOutNetwork},
    {"PackWeights", Kind::kWeightPacking,
     [](Graph g) { return PackWeights(std::move(g)); }, 30, true,
     MakeRandomNetwork},
};

class OneTransformTest : public testing::TestWithParam<Transform> {};

TEST_P(OneTransformTest, KeepsTheResultsAndRaisesNoPeak) {
  const Transform& transform = GetParam();
  int fired = 0;
  for (uint32_t seed = 0; seed < kSeedsAlone; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Graph given = transform.make(seed).graph;
    if (transform.after_versions) given = NumberVersions(std::move(given));
    const int64_t peak = PeakBytes(given, kWordAlignment);
    auto [graph, sites] = transform.apply(std::move(given));
    if (sites.empty()) continue;
    ++fired;
    const bool in_place_to_come = transform.kind != Kind::kInPlace;
    ASSERT_LE(PeakBytes(graph, kWordAlignment, in_place_to_come), peak);
    if (!transform.after_versions) graph = NumberVersions(std::move(graph));
    ASSERT_NO_FATAL_FAILURE(
        Specimen(transform.make(seed))
            .Check(PlanAsItIs(std::move(graph), Algorithm::kGreedy),
                   KeepsRounding(transform.kind)));
  }
  EXPECT_GE(fired, transform.least_fired);
  RecordProperty("fired", fired);
}

INSTANTIATE_TEST_SUITE_P(Each, OneTransformTest, testing::ValuesIn(kTransforms),
                         [](const auto& row) { return row.param.name; });

constexpr uint32_t kSeedsTogether = 40;

// On how many plans each kind of rewrite appeared.
class Tally {
 public:
  // Returns whether the plan's rewrites all keep the rounding.
  bool Add(const TestPlan& plan) {
    bool exact = true;
    if (plan.table().rewrites() == nullptr) return exact;
    for (const fb::Rewrite* rewrite : *plan.table().rewrites()) {
      ++plans_[rewrite->kind()];
      exact &= KeepsRounding(rewrite->kind());
    }
    return exact;
  }

  int count(Kind kind) { return plans_[kind]; }

  void ExpectEachUpTo(Kind last, int least) {
    for (const Kind kind : fb::EnumValuesRewriteKind()) {
      EXPECT_GE(plans_[kind], least) << fb::EnumNameRewriteKind(kind);
      testing::Test::RecordProperty(fb::EnumNameRewriteKind(kind),
                                    plans_[kind]);
      if (kind == last) break;
    }
  }

 private:
  std::map<Kind, int> plans_;
};

int64_t LivePeakOf(const TestPlan& plan) {
  return plan.table().lower_bound_bytes();
}

// With only the rewrites for memory.
PlanOptions ForCustomTarget(PlanOptions options) {
  options.target = fb::Target::kCustom;
  return options;
}

TEST(AllTransformsTest, TheDefaultsForMemoryKeepEveryBit) {
  Tally tally;
  for (uint32_t seed = 0; seed < kSeedsTogether; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(MakeRandomModel(seed));
    const TestPlan plan(specimen.graph(), ForCustomTarget(kQuickly));
    ASSERT_TRUE(tally.Add(plan));
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, /*exactly=*/true));
    ASSERT_LE(LivePeakOf(plan), plan.table().as_given_bytes());
  }
  tally.ExpectEachUpTo(Kind::kReordering, 10);
}

TEST(AllTransformsTest, SpeedKeepsTheResultsAndCostsNoMemory) {
  for (uint32_t seed = 0; seed < 2 * kSeedsTogether; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(seed % 4 == 0 ? MakeRandomModel(seed)
                                          : MakeRandomNetwork(seed));
    PlanOptions options = kQuickly;
    options.smallest = seed % 3 == 0;
    const TestPlan plain(specimen.graph(), ForCustomTarget(options));
    const TestPlan plan(specimen.graph(), options);
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, /*exactly=*/false));
    ASSERT_LE(plan.arena_bytes(), plain.arena_bytes());
    ASSERT_LE(plan.table().weight_bytes(), plain.table().weight_bytes());
    if (options.smallest) continue;
    options.arena_budget = plan.arena_bytes();
    ASSERT_LE(TestPlan(specimen.graph(), options).arena_bytes(),
              plan.arena_bytes());
  }
}

TEST(AllTransformsTest, TheSmallestPlanKeepsTheResults) {
  Tally tally;
  PlanOptions options = kQuickly;
  options.smallest = true;
  for (uint32_t seed = 0; seed < kSeedsTogether; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(MakeRandomModel(seed));
    Graph graph = specimen.graph();
    // It allows more recomputation.
    graph.training = seed % 4 < 2;
    const TestPlan plan(graph, options);
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, tally.Add(plan)));
    ASSERT_LE(plan.arena_bytes(), TestPlan(graph, kQuickly).arena_bytes());
  }
  tally.ExpectEachUpTo(Kind::kRecomputation, 3);
}

TEST(AllTransformsTest, StreamedPlansKeepTheResults) {
  Tally tally;
  for (uint32_t seed = 0; seed < kSeedsTogether / 2; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(seed % 5 < 3
                                ? MakeTallNetwork(kSeedsAlone + seed)
                                : MakeAwkwardNetwork(kSeedsAlone + seed));
    PlanOptions options = kQuickly;
    options.target = seed % 2 == 0 ? fb::Target::kCpu : fb::Target::kCortexM4;
    options.arena_budget =
        TestPlan(specimen.graph(), options).arena_bytes() * (1 + seed % 3) / 4;
    const TestPlan plan(specimen.graph(), options);
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, tally.Add(plan)));
  }
  EXPECT_GE(tally.count(Kind::kStreaming), 10);
}

TEST(AllTransformsTest, ABudgetKeepsTheResults) {
  Tally tally;
  int met = 0;
  for (uint32_t seed = 0; seed < kSeedsTogether; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(MakeRandomModel(kSeedsTogether + seed));
    const int64_t by_default =
        TestPlan(specimen.graph(), kQuickly).arena_bytes();
    PlanOptions options = kQuickly;
    options.arena_budget = by_default * (9 - seed % 7) / 10;
    const TestPlan plan(specimen.graph(), options);
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, tally.Add(plan)));
    ASSERT_LE(plan.arena_bytes(), by_default);
    met += plan.arena_bytes() <= *options.arena_budget;
  }
  EXPECT_GE(met, 10);
  RecordProperty("met", met);
  tally.ExpectEachUpTo(Kind::kRecomputation, 1);
}

// As a reader does. No policy applies to an input that is changed in secret.
Graph WithChangedInputsMarked(Graph graph) {
  EntryPoint& entry = graph.entry_points[0];
  const UseLists uses(graph, entry);
  for (Port& input : entry.inputs) {
    if (uses.IsWrittenIn(input.operand.tensor.storage, 0, entry.nodes.size())) {
      input.operand.access = Access::kUpdate;
    }
  }
  return graph;
}

// The profiler finds it if a run changes an input that it must not.
TEST(AllTransformsTest, EachInputPolicyKeepsTheResults) {
  using enum InputPolicy;
  const std::vector<InputRule> policies[] = {
      {{"", kPreserve}},
      {{"", kExternal}},
      {{"exact", kPreserve}, {"x", kExternal}}};
  Tally tally;
  for (uint32_t seed = 0; seed < kSeedsTogether; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Specimen specimen(MakeRandomModel(2 * kSeedsTogether + seed));
    PlanOptions options = kQuickly;
    options.input_rules = policies[seed % std::size(policies)];
    options.smallest = seed % 4 < 2;
    const TestPlan plan(WithChangedInputsMarked(specimen.graph()), options);
    ASSERT_NO_FATAL_FAILURE(specimen.Check(plan, tally.Add(plan)));
  }
  tally.ExpectEachUpTo(Kind::kReordering, 5);
}

}  // namespace
}  // namespace memplan
