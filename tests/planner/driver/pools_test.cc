// Pools and caps, from a graph to a run.

#include <gmock/gmock.h>

#include "planner/analysis/counts.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// `hot` is read in a loop, and `cold` more often outside it. They live
// together.
struct HotAndCold {
  HotAndCold() {
    const Tensor total = b.Stored("total", {16}, Space::kState);
    b.Loop(10);
    b.Apply(Function::kAdd, {total, hot}, total);
    b.Add(Op::kEnd);
    b.Apply(Function::kMulAdd, {total, cold, cold}, total);
    b.Output(total);
  }

  TestGraph b;
  Tensor cold = b.Input("cold", {16});
  Tensor hot = b.Input("hot", {16});
};

const PlanOptions kOneBufferOfSram = {.pools = {{"sram", 64}, {"dram"}}};

TEST(PoolsTest, AUseInALoopCountsForEachIteration) {
  const HotAndCold model;
  const std::vector storages = {model.hot.storage, model.cold.storage};
  EXPECT_THAT(CountUses(model.b.graph, storages), ElementsAre(10, 2));

  const TestPlan plan(model.b.graph, kOneBufferOfSram);
  const auto buffers = plan.plan().program(0).buffers;
  EXPECT_EQ(buffers[plan.BufferNamed("hot")].pool(), 0);
  EXPECT_EQ(buffers[plan.BufferNamed("cold")].pool(), 1);
}

TEST(PoolsTest, TheVerifierHoldsArenasToTheirLimits) {
  PlanOptions options = kOneBufferOfSram;
  options.max_allocation = 100;
  TestPlan plan(HotAndCold().b.graph, options);
  ASSERT_THAT(Verify(plan.plan()), IsEmpty());

  ASSERT_TRUE(plan.Edit([](fb::ProgramT& program) {
                    program.pools[0]->size = 65;
                    program.pools[1]->size = 101;
                  })
                  .ok());
  EXPECT_THAT(Verify(plan.plan()),
              ElementsAre(HasSubstr("pool 'sram' holds 65 bytes"),
                          HasSubstr("arena 'dram' has 101 bytes")));
  EXPECT_FALSE(
      plan.Edit([](fb::ProgramT& program) { program.pools[1]->tier = 2; })
          .ok());
}

TEST(PoolsTest, PoolsDoNotChangeTheOutputs) {
  int both_used = 0;
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, inputs] = MakeRandomGraph(seed);
    const TestPlan one(graph, {.alignment = 4});
    const TestPlan two(
        graph,
        {.alignment = 4, .pools = {{"sram", one.arena_bytes() / 2}, {"dram"}}});
    ASSERT_THAT(Verify(two.plan()), IsEmpty());
    ASSERT_EQ(Invoke(*one.Load(), inputs), Invoke(*two.Load(), inputs));
    ASSERT_THAT(two.Measure(inputs).findings, IsEmpty());
    both_used += two.arena_bytes() > 0;
  }
  EXPECT_GT(both_used, 30);
}

TEST(PoolsTest, StreamsStayApartInEveryPool) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    const Graph graph = MakeTwoStreamGraph(seed);
    const int64_t bytes = TestPlan(graph, {.as_given = true}).arena_bytes();
    const TestPlan plan(graph, {.as_given = true,
                                .algorithm = Algorithm::kGreedy,
                                .pools = {{"sram", bytes / 3}, {"dram"}},
                                .max_allocation = bytes / 2});
    ASSERT_THAT(Verify(plan.plan()), IsEmpty()) << seed;
  }
}

}  // namespace
}  // namespace memplan
