#include "planner/transform/recompute/recompute.h"

#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr int64_t kCount = 64;
constexpr int64_t kBytes = 4 * kCount;
constexpr double kAnyFlops = 1e30;

// The outputs of two calls, so that a state which went wrong shows too.
std::vector<uint32_t> OutputBits(const Graph& graph,
                                 const std::vector<Array>& inputs) {
  const TestPlan plan(
      Job{{NumberVersions(DropUnusedStorages(graph))}, std::vector<Rank>(1)},
      {.algorithm = Algorithm::kGreedy, .target = fb::Target::kCustom});
  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  const auto session = plan.Load();
  std::vector<uint32_t> bits;
  for (int call = 0; call < 2; ++call) {
    for (const Floats& output : Invoke(*session, inputs)) {
      for (const float x : output) bits.push_back(std::bit_cast<uint32_t>(x));
    }
  }
  return bits;
}

class RecomputeTest : public testing::Test, protected TestGraph {
 protected:
  Tensor Weight(const Dims& shape = {kCount}) {
    return Stored("w" + std::to_string(graph.storages.size()), shape,
                  Space::kWeight);
  }

  Tensor Of(const std::string& name, Function function,
            const std::vector<Tensor>& arguments) {
    Tensor y = New(name, arguments[0].shape);
    Apply(function, arguments, y);
    return y;
  }

  Tensor Sum(const Tensor& x) {
    Tensor y = New("sum", {});
    Add(Op::kReduce, {Read(x), Write(y)}).attributes.axes = x.rank();
    return y;
  }

  void Use(const Tensor& x) { Output(Sum(x)); }

  // Holds `units` of kBytes for a moment.
  void Crowd(int64_t units = 8) {
    const Tensor crowd = New("crowd", {units * kCount});
    Fill(crowd, 1);
    Use(crowd);
  }

  // Each layer's result is needed again in the reverse order.
  void TrainingChain(int layers) {
    std::vector<Tensor> saved = {Weight()};
    for (int i = 1; i <= layers; ++i) {
      saved.push_back(
          Of("x" + std::to_string(i), Function::kSin, {saved.back()}));
    }
    Tensor gradient = Of("g", Function::kCos, {saved.back()});
    for (int i = layers; i > 0; --i) {
      gradient = Of("g", Function::kSub, {saved[i], gradient});
    }
    Output(gradient);
  }

  // Returns the storages that were computed again.
  std::vector<std::string> Shrink(int64_t goal = 0, double most = kAnyFlops) {
    after = Recompute(graph, {goal, 4}, most);
    EXPECT_LE(AddedFlops(), most);
    if (runs) {
      EXPECT_EQ(OutputBits(after.graph, {}), OutputBits(graph, {}));
    }
    std::vector<std::string> names;
    for (size_t i = graph.storages.size(); i < after.graph.storages.size();
         ++i) {
      llvm::StringRef name = after.graph.storages[i].name;
      EXPECT_TRUE(name.consume_back(".recomputed"));
      names.push_back(name.str());
    }
    EXPECT_EQ(names.empty(), after.sites.empty());
    return names;
  }

  int64_t Peak() const { return PeakBytes(after.graph, 4); }
  double AddedFlops() const {
    return CountFlops(after.graph) - CountFlops(graph);
  }

  Rewritten after;
  bool runs = true;
};

TEST_F(RecomputeTest, AChainMeetsTheSquareRootBound) {
  // With room for 8, segments of 8, 7, ..., 1 repeat each layer at most once.
  TrainingChain(36);
  Shrink((8 + 1) * kBytes);
  EXPECT_EQ(Peak(), (8 + 1) * kBytes);
  EXPECT_EQ(AddedFlops(), (36 - 8) * kCount);
}

TEST_F(RecomputeTest, TheArithmeticAllowedLimitsThePeak) {
  TrainingChain(36);
  Shrink(0, 10 * kCount);
  EXPECT_EQ(Peak(), (36 - 10 + 1) * kBytes);
}

TEST_F(RecomputeTest, MoreArithmeticGetsBelowTheSquareRoot) {
  TrainingChain(36);
  Shrink();
  EXPECT_LE(Peak(), 4 * kBytes);
}

TEST_F(RecomputeTest, AGoalThatIsMetChangesNothing) {
  TrainingChain(8);
  EXPECT_THAT(Shrink(9 * kBytes), IsEmpty());
}

TEST_F(RecomputeTest, TakesTheCheapestThatIsEnough) {
  const Tensor product = New("product", {8, 8});
  Add(Op::kMatmul,
      {Read(Weight({8, 8})), Read(Weight({8, 8})), {}, Write(product)});
  const Tensor sine = Of("sine", Function::kSin, {Weight()});
  const Tensor copy = New("copy", {kCount});
  Copy(Weight(), copy);
  Crowd();
  for (const Tensor& x : {product, sine, copy}) Use(x);

  EXPECT_THAT(Shrink(10 * kBytes + 4), ElementsAre("copy"));
  EXPECT_THAT(Shrink(9 * kBytes + 4), UnorderedElementsAre("copy", "sine"));
  EXPECT_THAT(Shrink(0, 0), ElementsAre("copy"));
}

TEST_F(RecomputeTest, SpendsNothingThatLeavesThePeak) {
  const Tensor idle = Of("idle", Function::kSin, {Weight()});
  Crowd(8);
  Use(idle);
  Crowd(9);
  EXPECT_THAT(Shrink(), IsEmpty());
}

TEST_F(RecomputeTest, TwoValuesShareTheirChain) {
  const Tensor root = Of("root", Function::kSin, {Weight()});
  const Tensor stem = Of("stem", Function::kCos, {root});
  const Tensor left = Of("left", Function::kExp, {stem});
  const Tensor right = Of("right", Function::kNeg, {stem});
  Crowd();
  Use(left);
  Use(right);
  EXPECT_THAT(Shrink(), UnorderedElementsAre("root", "stem", "left", "right"));
  EXPECT_EQ(Peak(), 8 * kBytes + 4);
}

TEST_F(RecomputeTest, KeepsOneInputInPlaceOfItsReaders) {
  runs = false;
  const Tensor x = Input("x", {kCount});
  const Tensor left = Of("left", Function::kExp, {x});
  const Tensor right = Of("right", Function::kNeg, {x});
  Crowd();
  Use(left);
  Use(right);
  EXPECT_THAT(Shrink(), UnorderedElementsAre("left", "right"));
  EXPECT_EQ(Peak(), 9 * kBytes + 4);
}

TEST_F(RecomputeTest, CountsTheInputThatItWouldHaveToKeep) {
  runs = false;
  const Tensor x = Input("x", {2 * kCount});
  const Tensor half = Of("half", Function::kExp, {Slice(x, 0, 0, kCount)});
  Crowd();
  Use(half);
  EXPECT_THAT(Shrink(), IsEmpty());
}

TEST_F(RecomputeTest, CountsItsTemporaries) {
  const Tensor wide = Of("wide", Function::kSin, {Weight({6 * kCount})});
  const Tensor part = Of("part", Function::kExp, {Slice(wide, 0, 0, kCount)});
  Crowd();
  const Tensor later = New("later", {7 * kCount});
  Add(Op::kOpaque, {Write(later)});
  Add(Op::kOpaque, {Read(later), Read(part)});
  runs = false;
  EXPECT_THAT(Shrink(), IsEmpty());
}

TEST_F(RecomputeTest, RepeatsEveryStepThatWritesAValue) {
  const Tensor joined = New("joined", {kCount});
  Fill(Slice(joined, 0, 0, kCount / 2), 3);
  Copy(Weight({kCount / 2}), Slice(joined, 0, kCount / 2, kCount / 2));
  Apply(Function::kSin, {joined}, joined);
  const Tensor places = New("places", {2}, DType::kI64);
  Fill(places, 5);
  Add(Op::kScatter, {Read(Weight({2})), Read(places),
                     Update(*Broadcast(joined, {2, kCount}))})
      .attributes.accumulate = true;
  Crowd();
  Use(joined);
  EXPECT_THAT(Shrink(), UnorderedElementsAre("joined", "places"));
}

TEST_F(RecomputeTest, RepeatsABatchNormWithoutItsRunningStatistics) {
  const Tensor mean = Stored("mean", {4}, Space::kState);
  const Tensor variance = Stored("variance", {4}, Space::kState);
  const Tensor y = New("y", {16, 4});
  const Tensor rstd = New("rstd", {4});
  Attributes& norm = Add(Op::kBatchNorm, {Read(Weight({16, 4})),
                                          {},
                                          {},
                                          Update(mean),
                                          Update(variance),
                                          Write(y),
                                          {},
                                          Write(rstd)})
                         .attributes;
  norm.training = true;
  norm.momentum = 0.5;
  Output(rstd);
  Crowd();
  Use(Of("square", Function::kMul, {y, y}));
  Output(mean);
  Output(variance);
  EXPECT_THAT(Shrink(), UnorderedElementsAre("y", "rstd"));
}

TEST_F(RecomputeTest, LeavesAValueWhoseInputHasChanged) {
  const Tensor state = Stored("state", {kCount}, Space::kState);
  const Tensor stale = Of("stale", Function::kSin, {state});
  Apply(Function::kNeg, {Slice(state, 0, 1, 1)}, Slice(state, 0, 1, 1));
  const Tensor fresh = Of("fresh", Function::kSin, {state});
  Crowd();
  Use(stale);
  // The repeat still comes before this write.
  Copy(fresh, state);
  EXPECT_THAT(Shrink(), ElementsAre("fresh"));
}

TEST_F(RecomputeTest, ReadsAConcatThatHasOnlyGrownSince) {
  const Tensor joined = New("joined", {2 * kCount});
  const Tensor first = Slice(joined, 0, 0, kCount);
  Copy(Weight(), first);
  const Tensor inner = Of("inner", Function::kSin, {first});
  Apply(Function::kCos, {inner}, Slice(joined, 0, kCount, kCount));
  Crowd();
  Use(inner);
  Use(joined);
  EXPECT_THAT(Shrink(), ElementsAre("inner"));
}

TEST_F(RecomputeTest, LeavesAValueThatIsStillBeingWritten) {
  const Tensor x = Of("x", Function::kSin, {Weight()});
  Crowd();
  Fill(Slice(x, 0, 0, 1), 7);
  Use(x);
  EXPECT_THAT(Shrink(), IsEmpty());
}

TEST_F(RecomputeTest, LeavesOpaqueStepsAndWhatTheyMayAlias) {
  runs = false;
  const Tensor random = New("random", {kCount});
  Add(Op::kOpaque, {Write(random)});
  const Tensor base = Of("base", Function::kSin, {Weight()});
  const Tensor view = New("view", {kCount});
  for (Operand& operand :
       Add(Op::kOpaque, {Read(base), Write(view)}).operands) {
    operand.may_alias = true;
  }
  const Tensor derived = Of("derived", Function::kSin, {base});
  Fill(view, 0);
  Crowd();
  for (const Tensor& x : {random, base, derived}) Use(x);
  EXPECT_THAT(Shrink(), IsEmpty());
}

TEST_F(RecomputeTest, RepeatsBeforeALoopButNothingFromInside) {
  const Tensor outer = Of("outer", Function::kSin, {Weight()});
  const Tensor inner = New("inner", {kCount});
  const Tensor total = New("total", {kCount});
  Fill(inner, 0);
  Loop(3);
  Apply(Function::kCos, {inner}, inner);
  Add(Op::kEnd);
  Crowd();
  Copy(inner, total);
  Loop(2);
  Apply(Function::kAdd, {total, outer}, total);
  Add(Op::kEnd);
  Output(total);
  EXPECT_THAT(Shrink(), ElementsAre("outer"));
}

TEST_F(RecomputeTest, LeavesWhatAnotherStreamReadsOrMayChange) {
  const Tensor state = Stored("state", {kCount}, Space::kState);
  const Tensor shared = Of("shared", Function::kSin, {Weight()});
  const Tensor racing = Of("racing", Function::kSin, {state});
  const Tensor own = Of("own", Function::kSin, {Weight()});
  Record(0);
  Crowd();
  Use(racing);
  Use(own);
  stream = 1;
  Wait(0);
  Copy(shared, state);
  EXPECT_THAT(Shrink(), ElementsAre("own"));
}

TEST_F(RecomputeTest, EntryPointsShareTheArithmetic) {
  runs = false;
  TrainingChain(20);
  graph.entry_points.push_back({.name = "empty"});
  graph.entry_points.push_back({.name = "shorter"});
  TrainingChain(16);
  Shrink(0, 10 * kCount);
  EXPECT_EQ(Peak(), (13 + 1) * kBytes);
}

// Adds peaks at random places, over which all that can be dropped is.
Graph WithPeaks(Graph graph, uint32_t seed) {
  std::mt19937 random(seed);
  const int64_t bytes = PeakBytes(graph, 4);
  std::vector<Node>& nodes = graph.entry_points[0].nodes;
  for (uint32_t i = 0; i < seed % 3; ++i) {
    const Tensor peak = graph.AddTensor("peak", DType::kU8, {bytes});
    Node fill{.op = Op::kFill, .operands = {Write(peak)}};
    fill.attributes.literals = {{0, 0, 0}};
    const auto place = nodes.begin() + random() % nodes.size();
    fill.stream = place->stream;
    nodes.insert(place, std::move(fill));
  }
  return graph;
}

TEST(RecomputePropertiesTest, RandomModelsKeepTheirBits) {
  int changed = 0;
  for (uint32_t seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    const auto [model, inputs] =
        seed % 4 < 2 ? MakeRandomModel(seed) : MakeRandomGraph(seed);
    const Graph graph = WithPeaks(model, seed);
    const int64_t peak = PeakBytes(graph, 4);
    const double most = seed % 7 == 0 ? 0.2 * CountFlops(graph) : kAnyFlops;
    const Rewritten after =
        Recompute(graph, {seed % 5 == 0 ? peak * 9 / 10 : 0, 4}, most);
    if (after.sites.empty()) continue;
    ++changed;
    ASSERT_LT(PeakBytes(after.graph, 4), peak);
    ASSERT_LE(CountFlops(after.graph) - CountFlops(graph), most);
    ASSERT_EQ(OutputBits(after.graph, inputs), OutputBits(graph, inputs));
  }
  EXPECT_GT(changed, 30);
}

}  // namespace
}  // namespace memplan
