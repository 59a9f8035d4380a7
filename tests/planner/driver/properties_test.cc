// Seeded properties of the whole chain.

#include <gmock/gmock.h>

#include <bitset>

#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/lives.h"
#include "profiler/verify/verify.h"
#include "tests/support/random_graph.h"
#include "tests/support/test_plan.h"

namespace memplan {
namespace {

using testing::IsEmpty;
using testing::Not;

TEST(PropertiesTest, PlannedAndUnsharedGiveTheSameOutputs) {
  int folded = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, inputs] = MakeRandomGraph(seed);
    // Dead code would hide most steps, and whether state updates are folded.
    const TestPlan planned(graph, {.as_given = seed % 4 < 2, .alignment = 4});
    // No transform has touched this one.
    const TestPlan unshared(
        Job{{NumberVersions(DropUnusedStorages(graph))}, std::vector<Rank>(1)},
        {.algorithm = Algorithm::kNone});
    ASSERT_THAT(Verify(planned.plan()), IsEmpty());
    ASSERT_THAT(Verify(unshared.plan()), IsEmpty());
    folded += seed % 4 < 2 && planned.table().steps()->size() <
                                  unshared.table().steps()->size();

    const auto ours = planned.Load();
    const auto reference = unshared.Load();
    for (int call = 0; call < 2; ++call) {
      ASSERT_EQ(Invoke(*ours, inputs), Invoke(*reference, inputs));
    }
    const Profile profile = planned.Measure(inputs);
    ASSERT_THAT(profile.findings, IsEmpty());
    ASSERT_LE(profile.measured_bytes, planned.arena_bytes());
    ASSERT_LE(profile.measured_live_bytes, planned.table().lower_bound_bytes());
  }
  EXPECT_GT(folded, 25);
}

TEST(PropertiesTest, TheVerifierAndTheProfilerEachCatchABrokenOffset) {
  int broken = 0;
  for (uint32_t seed = 0; seed < 100; seed += 2) {
    SCOPED_TRACE(seed);
    const auto [graph, inputs] = MakeRandomGraph(seed);
    TestPlan plan(graph, {.as_given = true});
    const Program program = plan.plan().program(0);
    const Names names(plan.plan(), program);
    const std::vector<Life> lives =
        DeriveTimelines(plan.plan(), program)[0].lives;
    // Put a later buffer on one that is wholly read after the last step.
    const auto whole_output = [&](const Life& life) {
      return std::ranges::any_of(
          AsSpan(program.table->entry_points()->Get(0)->outputs()),
          [&](const fb::Port& port) {
            return program.BufferOf(port.operand()) == life.buffer &&
                   Extent(program.LayoutOf(port.operand())).begin == 0;
          });
    };
    const auto victim = std::ranges::find_if(lives, whole_output);
    if (victim == lives.end() || victim + 1 == lives.end()) continue;
    plan.MoveOnto(names.Buffer(lives.back().buffer),
                  names.Buffer(victim->buffer));
    ++broken;

    ASSERT_THAT(Verify(plan.plan()), Not(IsEmpty()));
    ASSERT_THAT(plan.Measure(inputs).findings, Not(IsEmpty()));
  }
  EXPECT_GT(broken, 25);
}

// before[b][a]: a chain of stream order and events leads from step a to step b.
std::vector<std::bitset<128>> Closure(const Program& program) {
  std::vector<std::bitset<128>> before(program.steps.size());
  for (size_t b = 0; b < before.size(); ++b) {
    for (size_t a = 0; a < b; ++a) {
      const fb::Step& first = program.steps[a];
      const fb::Step& second = program.steps[b];
      if (first.stream() == second.stream() ||
          (first.op() == Op::kRecord && second.op() == Op::kWait &&
           program.AttributesOf(first).event() ==
               program.AttributesOf(second).event())) {
        before[b] |= before[a];
        before[b][a] = true;
      }
    }
  }
  return before;
}

TEST(PropertiesTest, TwoStreamsNeverShareBytesWithoutAnOrdering) {
  int shared_across_streams = 0;
  for (uint32_t seed = 0; seed < 150; ++seed) {
    const TestPlan plan(MakeTwoStreamGraph(seed), {.as_given = true});
    ASSERT_THAT(Verify(plan.plan()), IsEmpty()) << seed;
    const Program program = plan.plan().program(0);
    const auto before = Closure(program);
    std::vector<std::pair<size_t, const fb::Buffer*>> uses;
    for (size_t step = 0; step < program.steps.size(); ++step) {
      for (const fb::Operand& operand :
           program.OperandsOf(program.steps[step])) {
        const fb::Buffer* buffer = &program.buffers[program.BufferOf(operand)];
        for (const auto& [earlier, other] : uses) {
          if (other == buffer ||
              other->offset() >= buffer->offset() + buffer->size() ||
              buffer->offset() >= other->offset() + other->size()) {
            continue;
          }
          // Buffers are numbered in order of birth.
          ASSERT_TRUE(other < buffer && before[step][earlier]) << seed;
          shared_across_streams +=
              program.steps[step].stream() != program.steps[earlier].stream();
        }
        uses.emplace_back(step, buffer);
      }
    }
  }
  EXPECT_GT(shared_across_streams, 150);
}

TEST(PropertiesTest, RewritesKeepTwoStreamsInOrder) {
  const std::vector<Array> inputs = {ToArray(Floats(16, 3), {16})};
  for (uint32_t seed = 0; seed < 50; ++seed) {
    const TestPlan plan(MakeTwoStreamGraph(seed), {.smallest = true});
    ASSERT_THAT(Verify(plan.plan()), IsEmpty()) << seed;
    ASSERT_THAT(Invoke(*plan.Load(), inputs)[0], testing::Each(3)) << seed;
  }
}

TEST(PropertiesTest, TheVerifierCatchesAMissingEvent) {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    TestPlan plan(MakeTwoStreamGraph(seed), {.as_given = true});
    // Nothing else can order what the first wait orders.
    ASSERT_TRUE(plan.Edit([](fb::ProgramT& program) {
                      const auto wait = std::ranges::find(
                          program.steps, Op::kWait, &fb::Step::op);
                      program.steps.erase(wait);
                      *program.entry_points[0]->steps = {
                          0, static_cast<uint32_t>(program.steps.size())};
                    })
                    .ok());
    ASSERT_THAT(Verify(plan.plan()),
                testing::Contains(testing::HasSubstr("no event orders")))
        << seed;
  }
}

TEST(PropertiesTest, TheSameGraphGivesTheSameBytes) {
  EXPECT_EQ(TestPlan(MakeRandomGraph(7).graph).bytes(),
            TestPlan(MakeRandomGraph(7).graph).bytes());
}

}  // namespace
}  // namespace memplan
