#include <gmock/gmock.h>

#include <numeric>

#include "planner/analysis/footprint.h"
#include "planner/analysis/lifetimes.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::IsEmpty;

Rewritten InPlace(const Graph& graph) {
  return RunInPlace(NumberVersions(graph));
}

TestPlan PlanNumbered(const Graph& graph) {
  return {Job{{DropUnusedStorages(graph)}, std::vector<Rank>(1)},
          {.as_given = true, .alignment = 4}};
}

// Also checks that the plan verifies, and computes what it did before.
size_t StepsInPlace(const TestGraph& b) {
  std::vector<Array> inputs;
  for (const Port& input : b.graph.entry_points[0].inputs) {
    Floats values(ElementCount(input.operand.tensor.shape));
    std::iota(values.begin(), values.end(), 1.0F);
    inputs.push_back(ToArray(values, input.operand.tensor.shape));
  }
  const auto [graph, sites] = InPlace(b.graph);
  const TestPlan plan = PlanNumbered(graph);
  EXPECT_THAT(Verify(plan.plan()), IsEmpty());
  EXPECT_EQ(Invoke(*plan.Load(), inputs),
            Invoke(*PlanNumbered(NumberVersions(b.graph)).Load(), inputs));
  return sites.size();
}

Tensor Added(TestGraph& b, const Tensor& left, const Tensor& right) {
  Tensor y = b.New("sum", left.shape);
  b.Apply(Function::kAdd, {left, right}, y);
  return y;
}

TEST(InPlaceTest, AChainNeedsOneBufferAndMeasuresSo) {
  TestGraph b;
  const Tensor a = b.Negated("a", b.Input("x", {4}));
  const Tensor y = b.New("y", {4});
  b.Add(Op::kSoftmax, {Read(Added(b, a, a)), Write(y)});
  b.Output(y);

  EXPECT_EQ(StepsInPlace(b), 3);
  const TestPlan plan = PlanNumbered(InPlace(b.graph).graph);
  EXPECT_EQ(plan.arena_bytes(), 16);
  const Profile profile = plan.Measure({ToArray({1, 2, 3, 4}, {4})});
  EXPECT_THAT(profile.findings, IsEmpty());
  EXPECT_EQ(profile.measured_bytes, 16);
  EXPECT_EQ(profile.measured_live_bytes, 16);
}

TEST(InPlaceTest, AnOperandThatIsNeededLaterStays) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  b.Output(Added(b, b.Negated("a", x), x));
  EXPECT_EQ(StepsInPlace(b), 1);
}

TEST(InPlaceTest, NotWhereAnotherOperandViewsTheStorageDifferently) {
  TestGraph b;
  const Tensor x = b.Input("x", {3, 3});
  const Tensor z = b.Input("z", {3, 3});
  b.Output(Added(b, x, Transpose(x, 0, 1)));
  b.Output(Added(b, z, *Broadcast(Select(z, 0, int64_t{0}), z.shape)));
  EXPECT_EQ(StepsInPlace(b), 0);
}

TEST(InPlaceTest, NotOnWhatTheCallerKeeps) {
  for (const auto policy : {InputPolicy::kPreserve, InputPolicy::kExternal}) {
    TestGraph b;
    b.Output(b.Negated("y", b.Input("x", {4})));
    b.entry().inputs[0].policy = policy;
    b.Output(b.Negated("z", b.Stored("state", {4}, Space::kState)));
    b.Negated("of_output", b.entry().outputs[0].operand.tensor);
    EXPECT_THAT(InPlace(b.graph).sites, IsEmpty());
  }
}

TEST(InPlaceTest, AMatmulTakesItsBiasOnly) {
  for (const bool biased : {false, true}) {
    TestGraph b;
    const Tensor y = b.New("y", {3, 3});
    Node& node =
        b.Add(Op::kMatmul,
              {Read(b.Input("a", {3, 3})), Read(b.Input("b", {3, 3})),
               biased ? Read(b.Input("bias", {3, 3})) : Operand{}, Write(y)});
    node.attributes.beta = 2;
    b.Output(y);
    EXPECT_EQ(StepsInPlace(b), biased ? 1 : 0);
  }
}

TEST(InPlaceTest, ACastNeedsTheSameWidth) {
  TestGraph b;
  const Tensor whole = b.New("whole", {4}, DType::kI32);
  const Tensor wide = b.New("wide", {4}, DType::kF64);
  const Tensor y = b.New("y", {4});
  b.Copy(b.Input("x", {4}), whole);
  b.Copy(whole, wide);
  b.Copy(wide, y);
  b.Output(y);
  EXPECT_EQ(StepsInPlace(b), 1);
}

TEST(InPlaceTest, OnlyPrimitivesMaySeeAnotherLayout) {
  const auto transposed = [](TestGraph& b) {
    return b.Negated("t", Transpose(b.Input("x", {2, 3}), 0, 1));
  };
  TestGraph port;
  port.Output(transposed(port));
  EXPECT_EQ(StepsInPlace(port), 0);

  TestGraph opaque;
  opaque.Add(Op::kOpaque, {Read(transposed(opaque))});
  EXPECT_THAT(InPlace(opaque.graph).sites, IsEmpty());

  // Rows stay rows here, in another order.
  TestGraph inner;
  const Tensor t =
      inner.Negated("t", Transpose(inner.Input("x", {2, 3, 4}), 0, 1));
  inner.Output(inner.Negated("y", t));
  EXPECT_THAT(InPlace(inner.graph)
                  .graph.entry_points[0]
                  .nodes[0]
                  .operands[1]
                  .tensor.strides,
              testing::ElementsAre(4, 12, 1));
  EXPECT_EQ(StepsInPlace(inner), 1);
}

TEST(InPlaceTest, ALoopKeepsWhatItsNextIterationReads) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.New("y", {3, 4});
  const VariableId i = b.Loop(3);
  b.Copy(b.Negated("second", b.Negated("first", x)), Select(y, 0, i));
  b.Add(Op::kEnd);
  b.Output(y);
  EXPECT_EQ(StepsInPlace(b), 1);
}

TEST(InPlaceTest, AnArmTakesWhatDiesInIt) {
  TestGraph b;
  const Tensor condition = b.New("condition", {}, DType::kBool);
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.New("y", {4});
  b.Fill(condition, 1);
  b.Add(Op::kIf, {Read(condition)});
  b.Copy(b.Negated("second", b.Negated("first", b.Input("z", {4}))), y);
  b.Add(Op::kElse);
  b.Copy(b.Negated("other", x), y);
  b.Add(Op::kEnd);
  b.Output(y);
  EXPECT_EQ(StepsInPlace(b), 3);
}

TEST(InPlaceTest, AnotherStreamsReadMustBeWaitedFor) {
  for (const bool waits : {false, true}) {
    TestGraph b;
    const Tensor x = b.Input("x", {4});
    b.stream = 1;
    b.Output(b.Negated("aside", x));
    b.Record(0);
    b.stream = 0;
    if (waits) b.Wait(0);
    b.Output(b.Negated("y", x));
    if (!waits) b.Wait(0);
    const auto [graph, sites] = InPlace(b.graph);
    EXPECT_EQ(sites.size(), waits ? 1 : 0);
    EXPECT_THAT(Verify(PlanNumbered(graph).plan()), IsEmpty());
  }
}

TEST(InPlaceTest, TheVerifierSeesADestroyedValue) {
  TestGraph b;
  const Tensor x = b.Input("x", {4});
  const Tensor y = b.New("y", {2});
  b.Copy(Slice(x, 0, 0, 2), y);
  b.Output(y);
  b.Output(b.Negated("z", x));
  Graph graph = InPlace(b.graph).graph;
  ASSERT_THAT(Verify(PlanNumbered(graph).plan()), IsEmpty());

  std::ranges::reverse(graph.entry_points[0].nodes);
  EXPECT_THAT(Verify(PlanNumbered(graph).plan()),
              testing::Contains(testing::HasSubstr("has overwritten it")));
}

std::vector<int64_t> BytesByLifetimes(const Graph& graph) {
  std::vector<int64_t> live(graph.entry_points[0].nodes.size());
  const ArenaProblem arena = Must(FindLifetimes(graph, 8));
  for (const auto& buffer : arena.problem.buffers) {
    for (int64_t i = buffer.live.begin; i < buffer.live.end; ++i) {
      live[i] += buffer.size_bytes;
    }
  }
  return live;
}

TEST(InPlaceTest, LiveBytesForetellsTheLifetimes) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph =
        seed % 3 == 0 ? MakeTwoStreamGraph(seed) : MakeRandomModel(seed).graph;
    const EntryPoint& entry = graph.entry_points[0];
    ASSERT_EQ(LiveBytes(graph, entry, 8, /*in_place=*/false),
              BytesByLifetimes(NumberVersions(graph)));
    ASSERT_EQ(LiveBytes(graph, entry, 8),
              BytesByLifetimes(InPlace(graph).graph));
  }
}

}  // namespace
}  // namespace memplan
