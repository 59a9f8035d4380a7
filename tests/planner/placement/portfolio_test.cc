#include "planner/placement/portfolio.h"

#include <gtest/gtest.h>

#include "planner/placement/pairwise.h"
#include "tests/planner/placement/brute_force.h"

namespace memplan {
namespace {

constexpr int64_t kLittleWork = 5'000'000;

// Needs more than its live peak, and is too large to prove so in little work.
Problem Stubborn() {
  Problem problem = TightProblem(3, 200, 100'000, 30);
  for (Buffer& buffer : problem.buffers) {
    buffer.alignment = 1 << buffer.size_bytes % 9;
  }
  return problem;
}

// One buffer is born at each step.
Problem Stream(uint32_t seed, int64_t count, int64_t longest) {
  std::mt19937 random(seed);
  Problem problem;
  for (int64_t i = 0; i < count; ++i) {
    problem.buffers.push_back(
        {.live = {i, i + 1 + static_cast<int64_t>(random() % longest)},
         .size_bytes = 1 + static_cast<int64_t>(random() % 1000)});
  }
  return problem;
}

// For a stream, which IsValid would take too long over.
bool StreamIsValid(const Problem& problem, const Placement& placement) {
  for (size_t a = 0; a < problem.buffers.size(); ++a) {
    const Buffer& buffer = problem.buffers[a];
    if (placement.offsets[a] + buffer.size_bytes > placement.size_bytes) {
      return false;
    }
    const size_t end =
        std::min<size_t>(buffer.live.end, problem.buffers.size());
    for (size_t b = a + 1; b < end; ++b) {
      if (Collide(problem, placement.offsets, b, a)) return false;
    }
  }
  return true;
}

TEST(PortfolioTest, SizeAndOptimalAgreeWithBruteForce) {
  for (uint32_t seed = 0; seed < 1500; ++seed) {
    const Problem problem = seed % 3 == 0
                                ? ConstrainedProblem(seed / 3, 4, 5)
                                : RandomProblem(seed, seed % 8, 4, true);
    const SearchResult result = Search(problem, {.threads = 1});
    ASSERT_TRUE(IsValid(problem, result.placement)) << seed;
    ASSERT_EQ(result.placement.size_bytes, BruteForceOptimum(problem)) << seed;
    ASSERT_EQ(result.floor_bytes, result.placement.size_bytes) << seed;
    ASSERT_TRUE(result.placement.optimal) << seed;
  }
}

TEST(PortfolioTest, ACutShortSearchClaimsOnlyWhatIsTrue) {
  int unproved = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    const Problem problem = ConstrainedProblem(seed, 4, 5);
    const int64_t optimum = BruteForceOptimum(problem);
    const SearchResult result =
        Search(problem, {.work_limit = 0, .threads = 1});
    ASSERT_TRUE(IsValid(problem, result.placement)) << seed;
    ASSERT_LE(result.floor_bytes, optimum) << seed;
    ASSERT_EQ(result.placement.optimal, result.end == SearchEnd::kAnswered);
    if (result.placement.optimal) {
      ASSERT_EQ(result.placement.size_bytes, optimum) << seed;
    }
    unproved += !result.placement.optimal;
  }
  EXPECT_GT(unproved, 30);
}

TEST(PortfolioTest, ABudgetIsMetOrProvedOutOfReach) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    const Problem problem = ConstrainedProblem(seed, 4, 5);
    const int64_t optimum = BruteForceOptimum(problem);
    for (const int64_t budget : {optimum - 1, optimum}) {
      const SearchResult result =
          Search(problem, {.budget_bytes = budget, .threads = 1});
      ASSERT_EQ(result.end, SearchEnd::kAnswered) << seed;
      ASSERT_EQ(result.floor_bytes > budget, budget < optimum) << seed;
      ASSERT_EQ(result.placement.size_bytes, optimum) << seed;
    }
  }
}

TEST(PortfolioTest, BuffersInterlockThroughTheirGaps) {
  // offset 3  a .
  //        2  b b
  //        1  b b    b is below a, then above it
  //        0  . a
  const Problem problem{{{.name = "a",
                          .live = {0, 2},
                          .size_bytes = 4,
                          .gaps = {{{0, 1}, 3, 4}, {{1, 2}, 0, 1}}},
                         {.name = "b", .live = {0, 2}, .size_bytes = 2}}};
  const SearchResult result = Search(problem);
  EXPECT_TRUE(IsValid(problem, result.placement));
  EXPECT_EQ(result.placement.size_bytes, 4);
  EXPECT_TRUE(result.placement.optimal);
}

TEST(PortfolioTest, PairwiseSearchAgreesWithBruteForce) {
  for (uint32_t seed = 0; seed < 600; ++seed) {
    const Problem problem = RandomProblem(seed, 1 + seed % 7, 4, true);
    const int64_t optimum = BruteForceOptimum(problem);
    PairwiseSearch enough(problem, optimum);
    ASSERT_EQ(enough.Continue(INT64_MAX), Answer::kFits) << seed;
    ASSERT_TRUE(IsValid(problem, {enough.offsets(), optimum})) << seed;
    ASSERT_EQ(PairwiseSearch(problem, optimum - 1).Continue(INT64_MAX),
              Answer::kImpossible)
        << seed;
  }
}

TEST(PortfolioTest, IsValidAndNoWorseThanGreedyWithEveryConstraint) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    const Problem problem =
        RandomProblem(seed, 10 + 3 * seed, 100, seed % 4 > 0);
    const Placement placement =
        Search(problem, {.work_limit = seed % 2 * kLittleWork}).placement;
    ASSERT_TRUE(IsValid(problem, placement)) << seed;
    ASSERT_LE(placement.size_bytes, PlaceGreedyBySize(problem).size_bytes);
  }
}

TEST(PortfolioTest, FindsAPerfectPackingThatGreedyMisses) {
  // Rectangles cut from a block, one at a time from its lowest valley.
  constexpr int64_t kHeight = 1000;
  std::mt19937 random(5);
  Problem problem;
  std::vector<int64_t> top(24);
  for (auto at = top.begin(); *at < kHeight;
       at = std::ranges::min_element(top)) {
    const int64_t level = *at;
    const int64_t size =
        std::min<int64_t>(kHeight - level, 50 * (1 + random() % 6));
    const int64_t begin = at - top.begin();
    for (auto n = 1 + random() % 9; n > 0 && at != top.end() && *at == level;
         --n) {
      *at++ += size;
    }
    problem.buffers.push_back(
        {.live = {begin, at - top.begin()}, .size_bytes = size});
  }
  ASSERT_GT(PlaceGreedyBySize(problem).size_bytes, kHeight);

  const Placement placement = Search(problem).placement;

  EXPECT_TRUE(IsValid(problem, placement));
  EXPECT_EQ(placement.size_bytes, kHeight);
}

TEST(PortfolioTest, GoodHintsAreTakenWithoutSearching) {
  Problem problem = Stream(2, 300, 40);
  const Placement known =
      Search(problem, {.work_limit = 4 * kLittleWork}).placement;
  ASSERT_GT(Search(problem, {.work_limit = 0}).placement.size_bytes,
            known.size_bytes);
  for (size_t i = 0; i < problem.buffers.size(); ++i) {
    problem.buffers[i].hint = known.offsets[i];
  }
  EXPECT_EQ(Search(problem, {.work_limit = 0}).placement.size_bytes,
            known.size_bytes);
}

TEST(PortfolioTest, ThreadsChangeNothing) {
  for (const Problem& problem : {Stubborn(), Stream(1, 40'000, 60)}) {
    const SearchResult one =
        Search(problem, {.work_limit = 6 * kLittleWork, .threads = 1});
    ASSERT_EQ(one.end, SearchEnd::kWorkLimit);
    for (const unsigned threads : {2, 7}) {
      const SearchResult many =
          Search(problem, {.work_limit = 6 * kLittleWork, .threads = threads});
      EXPECT_EQ(many.placement.offsets, one.placement.offsets);
      EXPECT_EQ(many.work, one.work);
    }
  }
}

TEST(PortfolioTest, StoppingReturnsTheBestSoFar) {
  const Problem problem = Stubborn();
  std::vector<int64_t> sizes;
  const SearchResult result = Search(
      problem, {.should_stop = [&] { return sizes.size() == 6; },
                .on_progress =
                    [&](const auto& now) { sizes.push_back(now.size_bytes); }});

  EXPECT_EQ(result.end, SearchEnd::kStopped);
  EXPECT_FALSE(result.placement.optimal);
  EXPECT_TRUE(IsValid(problem, result.placement));
  EXPECT_TRUE(std::ranges::is_sorted(sizes, std::greater<>()));
  EXPECT_EQ(result.placement.size_bytes, sizes.back());
}

TEST(PortfolioTest, ALongListIsCutAndStaysValid) {
  Problem problem = Stream(4, 60'000, 30);
  problem.buffers[0].live.end = 60'000;
  problem.buffers[7'000].live.end = 41'000;
  const Placement placement =
      Search(problem, {.work_limit = 20 * kLittleWork}).placement;
  EXPECT_TRUE(StreamIsValid(problem, placement));
  EXPECT_LE(placement.size_bytes, LivePeak(problem) * 105 / 100);
}

TEST(PortfolioTest, BuffersOfOneSizeNeedNoSearch) {
  Problem problem = Stream(8, 40'000, 50);
  for (Buffer& buffer : problem.buffers) buffer.size_bytes = 4096;
  const Placement placement = Search(problem, {.work_limit = 0}).placement;
  EXPECT_TRUE(StreamIsValid(problem, placement));
  EXPECT_EQ(placement.size_bytes, LivePeak(problem));
}

TEST(PortfolioTest, UnorderedStreamsAreProvedToNeedBothPeaks) {
  const Problem first = Stream(9, 40, 6);
  Problem both = first;
  for (uint32_t a = 0; a < 40; ++a) {
    Buffer buffer = first.buffers[a];
    buffer.live = {buffer.live.begin + 100, buffer.live.end + 100};
    both.buffers.push_back(buffer);
    for (uint32_t b = 0; b < 40; ++b) {
      both.conflicts.push_back({BufferId{b}, BufferId{40 + a}});
    }
  }
  const Placement placement = Search(both).placement;
  EXPECT_TRUE(IsValid(both, placement));
  EXPECT_EQ(placement.size_bytes, 2 * LivePeak(first));
  EXPECT_TRUE(placement.optimal);
}

TEST(PortfolioTest, SharedPaddingIsProvedUnavoidable) {
  Problem problem = Stream(6, 200, 10);
  for (Buffer& buffer : problem.buffers) buffer.alignment = 256;
  const SearchResult result = Search(problem);
  EXPECT_TRUE(IsValid(problem, result.placement));
  EXPECT_GT(result.floor_bytes, LivePeak(problem));
  EXPECT_TRUE(result.placement.optimal);
}

TEST(PortfolioTest, HugeSizesAndTimesDoNotOverflow) {
  Problem problem = ConstrainedProblem(4, 6, 6);
  const int64_t optimum = BruteForceOptimum(problem);
  constexpr int64_t kScale = int64_t{1} << 53;
  for (Buffer& buffer : problem.buffers) {
    buffer.size_bytes *= kScale;
    buffer.alignment *= kScale;
    buffer.live = {(buffer.live.begin - 3) * (INT64_MAX / 3),
                   (buffer.live.end - 3) * (INT64_MAX / 3)};
  }
  const Placement placement = Search(problem).placement;
  EXPECT_EQ(placement.size_bytes, optimum * kScale);
  EXPECT_TRUE(placement.optimal);
}

}  // namespace
}  // namespace memplan
