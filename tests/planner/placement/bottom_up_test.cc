#include "planner/placement/bottom_up.h"

#include <gtest/gtest.h>

#include "planner/placement/priority.h"
#include "tests/planner/placement/brute_force.h"

namespace memplan {
namespace {

constexpr unsigned kAllRules = 31;

PruningRules Rules(unsigned bits) {
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0,
          (bits & 16) != 0};
}

// From nothing upwards, each time to the floor that the last failure proved.
int64_t Optimum(const Problem& problem, unsigned rules, uint32_t seed,
                int64_t* choices = nullptr) {
  Random random(seed);
  int64_t capacity = 0;
  for (const Part& part : SplitIntoParts(problem)) {
    const Contacts contacts(part);
    EXPECT_TRUE(contacts.complete);
    BottomUpSearch search(contacts, Rules(rules));
    for (;; capacity = search.floor_bytes()) {
      std::vector<int64_t> priorities(part.ids.size());
      for (int64_t& priority : priorities) priority = Below(random, 10'000);
      search.Start(capacity, priorities);
      const Answer answer = search.Continue(INT64_MAX, INT64_MAX);
      if (choices != nullptr) *choices += search.choices();
      if (answer == Answer::kFits) break;
    }
    EXPECT_TRUE(IsValid(part.problem, {search.offsets(), capacity})) << seed;
  }
  return capacity;
}

TEST(BottomUpTest, AgreesWithBruteForceUnderEverySetOfRules) {
  int above_the_bound = 0;
  for (uint32_t seed = 0; seed < 600; ++seed) {
    const Problem problem =
        seed % 2 == 0
            ? WithoutInterlocking(RandomProblem(seed, 1 + seed % 7, 4, true))
            : ConstrainedProblem(seed / 2, 4, 5);
    const int64_t optimum = BruteForceOptimum(problem);
    above_the_bound += optimum > LivePeak(problem);
    for (unsigned rules = 0; rules <= kAllRules; ++rules) {
      ASSERT_EQ(Optimum(problem, rules, seed), optimum) << seed << " " << rules;
    }
  }
  EXPECT_GT(above_the_bound, 100);
}

TEST(BottomUpTest, AgreesWithBruteForceOnPlainRectangles) {
  int above_the_bound = 0;
  for (uint32_t seed = 0; seed < 5000; ++seed) {
    const Problem problem = TightProblem(seed, 7, 5, 3);
    // A valid placement at the bound is optimal, so only others need a check.
    if (Optimum(problem, kAllRules, seed) == LivePeak(problem)) continue;
    const int64_t optimum = BruteForceOptimum(problem);
    ++above_the_bound;
    for (unsigned rules = 0; rules <= kAllRules; ++rules) {
      ASSERT_EQ(Optimum(problem, rules, seed), optimum) << seed << " " << rules;
    }
  }
  EXPECT_GT(above_the_bound, 2);
}

// On problems too large for brute force, where the rules have more to do.
TEST(BottomUpTest, NoRuleChangesAnAnswer) {
  std::array<int64_t, 6> choices{};
  for (uint32_t seed = 0; seed < 100; ++seed) {
    const Problem problem = ConstrainedProblem(seed, 7, 7);
    const int64_t optimum = Optimum(problem, kAllRules, seed, &choices[5]);
    for (int rule = 0; rule < 5; ++rule) {
      ASSERT_EQ(Optimum(problem, kAllRules ^ 1U << rule, seed, &choices[rule]),
                optimum)
          << seed << " " << rule;
    }
  }
  for (int rule = 0; rule < 5; ++rule) {
    EXPECT_NE(choices[rule], choices[5]) << "rule " << rule << " never applied";
  }
}

TEST(BottomUpTest, PausingChangesNothing) {
  const Part part = SplitIntoParts(TightProblem(1, 30, 40, 8))[0];
  const Contacts contacts(part);
  BottomUpSearch straight(contacts);
  BottomUpSearch paused(contacts);
  straight.Start(44, Traits(part).Priorities({}));
  paused.Start(44, Traits(part).Priorities({}));

  ASSERT_EQ(straight.Continue(INT64_MAX, INT64_MAX), Answer::kFits);
  int pauses = 0;
  while (paused.Continue(paused.work() + 1, INT64_MAX) == Answer::kOpen) {
    ++pauses;
  }

  EXPECT_GT(pauses, 10);
  EXPECT_EQ(paused.offsets(), straight.offsets());
}

}  // namespace
}  // namespace memplan
