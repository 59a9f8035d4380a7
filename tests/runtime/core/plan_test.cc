#include "runtime/core/plan.h"

#include <gmock/gmock.h>

#include <random>

#include "profiler/verify/verify.h"
#include "schema/limits.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::HasSubstr;

// y[i] = -weight[i], a row at a time.
Graph Rows(const std::string& weight_name = "weight") {
  TestGraph b;
  const Tensor weight = b.Stored(weight_name, {2, 4}, Space::kWeight);
  const Tensor y = b.New("y", {2, 4});
  const VariableId i = b.Loop(2);
  b.Apply(Function::kNeg, {Select(weight, 0, i)}, Select(y, 0, i));
  b.Add(Op::kEnd);
  b.Output(y);
  return b.graph;
}

std::string FaultAfter(const std::function<void(fb::ProgramT&)>& edit) {
  return TestPlan(Rows()).Edit(edit).message;
}

Code LoadEdited(const std::function<void(fb::PlanT&)>& edit) {
  fb::PlanT copy;
  TestPlan(Rows()).plan().root().UnPackTo(&copy);
  edit(copy);
  Plan plan;
  return Plan::Load(Serialize(copy), plan).code;
}

TEST(PlanTest, ANewerVersionOrFeatureIsRefused) {
  EXPECT_EQ(LoadEdited([](fb::PlanT&) {}), Code::kOk);
  EXPECT_EQ(
      LoadEdited([](fb::PlanT& p) { p.format_version = kFormatVersion + 1; }),
      Code::kNewerFormat);
  EXPECT_EQ(
      LoadEdited([](fb::PlanT& p) { p.features |= fb::Features{1ULL << 63}; }),
      Code::kNewerFormat);
}

TEST(PlanTest, NothingMayReachOutsideItsRegion) {
  EXPECT_THAT(FaultAfter([](fb::ProgramT& p) { p.pools[0]->size = 16; }),
              HasSubstr("outside its region"));
  EXPECT_THAT(FaultAfter([](fb::ProgramT& p) {
                p.variables[0] = {3, 0, VariableKind::kLoopIndex};
              }),
              HasSubstr("outside its buffer"));
  EXPECT_THAT(FaultAfter([](fb::ProgramT& p) {
                p.operands[0] = {0, 1, Access::kWrite, false};
              }),
              HasSubstr("a weight is written"));
}

TEST(PlanTest, TheLengthOfASpanCannotOverflow) {
  EXPECT_THAT(FaultAfter([](fb::ProgramT& p) {
                const auto in_arena = std::ranges::find(
                    p.buffers, Space::kArena, &fb::Buffer::space);
                p.spans.emplace_back(INT64_MIN, INT64_MAX, 0, 1,
                                     in_arena - p.buffers.begin());
              }),
              HasSubstr("time is out of range"));
}

TEST(PlanTest, StepsMustBeWellFormed) {
  EXPECT_THAT(
      FaultAfter([](fb::ProgramT& p) { std::swap(p.steps[0], p.steps[2]); }),
      HasSubstr("do not nest"));
  EXPECT_THAT(FaultAfter([](fb::ProgramT& p) {
                p.attributes[p.steps[1].attributes()]->function =
                    Function::kAdd;
              }),
              HasSubstr("number or access of operands"));
}

TEST(PlanTest, OnlyItsOwnWeightsAreTaken) {
  const TestPlan plan(Rows());
  Graph other_values = Rows();
  other_values.storages[0].contents = [](ByteSink sink) {
    sink(std::string(32, '\0'));
    return llvm::Error::success();
  };
  const auto fault = [&](std::string_view file) -> std::string {
    std::span<const std::byte> data;
    return plan.plan()
        .FindWeights(std::as_bytes(std::span(file)), data)
        .message;
  };
  const std::string_view own = plan.weights_file();

  EXPECT_EQ(fault(own), "");
  EXPECT_THAT(fault(own.substr(0, own.size() - 1)), HasSubstr("cut off"));
  EXPECT_THAT(fault(own.substr(0, 3)), HasSubstr("not written for this plan"));
  EXPECT_THAT(fault(TestPlan(Rows("renamed")).weights_file()),
              HasSubstr("not written for this plan"));
  EXPECT_THAT(fault(TestPlan(other_values).weights_file()),
              HasSubstr("other values"));
}

TEST(PlanTest, ADamagedPlanIsRefusedOrSafeToVerify) {
  const TestPlan original(MakeRandomGraph(3).graph);
  std::mt19937 random(4);
  int refused = 0;
  int invalid = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<std::byte> bytes = original.bytes();
    const size_t at = random() % bytes.size();
    bytes[at] ^= std::byte{1} << random() % 8;
    if (round % 10 == 0) bytes.resize(at);
    Plan plan;
    if (Plan::Load(bytes, plan).ok()) {
      invalid += !Verify(plan).empty();
    } else {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
  EXPECT_GT(invalid, 100);
}

}  // namespace
}  // namespace memplan
