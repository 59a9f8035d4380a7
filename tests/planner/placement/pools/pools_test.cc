#include "planner/placement/pools/pools.h"

#include <gmock/gmock.h>

#include <numeric>

#include "planner/placement/pools/arena.h"
#include "planner/placement/pools/assignment.h"
#include "tests/planner/placement/checks.h"

namespace memplan {
namespace {

using testing::ElementsAre;

constexpr std::optional<int64_t> kAnySize;
constexpr int64_t kLittleWork = 2'000'000;

Ids AllOf(const Problem& problem) {
  Ids ids(problem.buffers.size());
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

std::vector<int64_t> SizesOf(const PoolPlacement& placement) {
  std::vector<int64_t> sizes;
  for (const auto& arena : placement.arenas) sizes.push_back(arena.size_bytes);
  return sizes;
}

std::vector<int64_t> RandomUses(uint32_t seed, size_t count) {
  std::mt19937 random(seed);
  std::vector<int64_t> uses(count);
  for (int64_t& use : uses) use = 1 + random() % 9;
  return uses;
}

int64_t WorthIn(const Problem& problem, const PoolRequest& request,
                const PoolPlacement& placement, uint32_t pool) {
  int64_t worth = 0;
  for (size_t i = 0; i < problem.buffers.size(); ++i) {
    if (placement.arenas[placement.arena_of[i]].pool != pool) continue;
    worth += NeededBytes(problem.buffers[i]) * request.uses[i];
  }
  return worth;
}

testing::AssertionResult Obeys(const Problem& problem,
                               const PoolRequest& request,
                               const PoolPlacement& placement) {
  std::vector<int64_t> pool_bytes(request.capacities.size());
  for (const auto& [pool, bytes] : placement.arenas) {
    pool_bytes[pool] += bytes;
    if (!placement.overflows && bytes > request.cap_bytes.value_or(bytes)) {
      return testing::AssertionFailure() << "an arena passes the cap";
    }
  }
  bool overflows = false;
  for (size_t pool = 0; pool < pool_bytes.size(); ++pool) {
    overflows |=
        pool_bytes[pool] > request.capacities[pool].value_or(pool_bytes[pool]);
  }
  if (overflows != placement.overflows) {
    return testing::AssertionFailure() << "`overflows` is wrong";
  }
  for (size_t a = 0; a < problem.buffers.size(); ++a) {
    const Buffer& buffer = problem.buffers[a];
    const int64_t offset = placement.offsets[a];
    const auto& arena = placement.arenas[placement.arena_of[a]];
    if (offset < 0 || offset % buffer.alignment != 0 ||
        offset != buffer.pinned_offset.value_or(offset) ||
        (NeededBytes(buffer) > 0 &&
         offset + buffer.size_bytes > arena.size_bytes) ||
        (!request.pools.empty() &&
         arena.pool != request.pools[a].value_or(arena.pool))) {
      return testing::AssertionFailure() << a << " may not be at " << offset;
    }
    for (size_t b = 0; b < a; ++b) {
      if (placement.arena_of[a] == placement.arena_of[b] &&
          Collide(problem, placement.offsets, a, b)) {
        return testing::AssertionFailure() << a << " collides with " << b;
      }
    }
  }
  return testing::AssertionSuccess();
}

// Tries every offset of the buffers in `mask` from `next` on.
bool FitsByForce(const Problem& problem, uint32_t mask, int64_t room_bytes,
                 std::vector<int64_t>& offsets, size_t next = 0) {
  if (mask >> next == 0) return true;
  if ((mask >> next & 1) == 0) {
    return FitsByForce(problem, mask, room_bytes, offsets, next + 1);
  }
  const Buffer& buffer = problem.buffers[next];
  for (int64_t at = 0; at + buffer.size_bytes <= room_bytes;
       at += buffer.alignment) {
    offsets[next] = at;
    bool free = at == buffer.pinned_offset.value_or(at);
    for (size_t other = 0; other < next && free; ++other) {
      free =
          (mask >> other & 1) == 0 || !Collide(problem, offsets, next, other);
    }
    if (free && FitsByForce(problem, mask, room_bytes, offsets, next + 1)) {
      return true;
    }
  }
  return false;
}

bool FitsByForce(const Problem& problem, uint32_t mask, int64_t room_bytes) {
  std::vector<int64_t> offsets(problem.buffers.size());
  return FitsByForce(problem, mask, room_bytes, offsets);
}

TEST(LoadTest, AgreesWithCountingEachStep) {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    const Problem problem = RandomProblem(seed, 1 + seed % 23, 9, true);
    Load load(problem, AllOf(problem));
    std::vector<int64_t> levels(3 * problem.buffers.size() + 2);
    for (const uint32_t id : AllOf(problem)) {
      int64_t peak = 0;
      for (int64_t time = 0; time < std::ssize(levels); ++time) {
        const auto [low, high] = BytesAt(problem.buffers[id], 0, time);
        if (low < high) peak = std::max(peak, levels[time] + high - low);
        if (id % 3 != 0) levels[time] += high - low;
      }
      ASSERT_EQ(load.PeakWith(id), peak) << seed;
      load.Add(id);
      if (id % 3 == 0) load.Remove(id);
      ASSERT_EQ(load.peak_bytes(), std::ranges::max(levels)) << seed;
    }
  }
}

TEST(AssignmentTest, TwoBuffersThatShareBeatOneBetweenThem) {
  const Problem problem{{{.name = "A", .live = {0, 2}, .size_bytes = 192},
                         {.name = "B", .live = {1, 3}, .size_bytes = 128},
                         {.name = "C", .live = {2, 4}, .size_bytes = 96},
                         {.name = "D", .live = {0, 4}, .size_bytes = 600}}};

  const PoolPlacement placement =
      PlaceInPools(problem, {.capacities = {256, kAnySize}});

  EXPECT_THAT(placement.arena_of, ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(SizesOf(placement), ElementsAre(192, 728));
}

TEST(AssignmentTest, TheMostUsedGivesWayWhenTheRestWouldNotFit) {
  const Problem problem{{{.live = {0, 1}, .size_bytes = 100},
                         {.live = {0, 1}, .size_bytes = 60}}};

  const PoolPlacement placement =
      PlaceInPools(problem, {.capacities = {100, 60}, .uses = {1, 10}});

  EXPECT_THAT(placement.arena_of, ElementsAre(0, 1));
  EXPECT_FALSE(placement.overflows);
}

TEST(AssignmentTest, TheSameHoldsOfTooManyBuffersToEnumerate) {
  Problem problem;
  PoolRequest request{.capacities = {100, 60}};
  for (int64_t time = 0; time < 100; ++time) {
    problem.buffers.push_back({.live = {time, time + 1}, .size_bytes = 100});
    problem.buffers.push_back({.live = {time, time + 1}, .size_bytes = 60});
    request.uses.insert(request.uses.end(), {1, 10});
  }

  EXPECT_THAT(SizesOf(PlaceInPools(problem, request)), ElementsAre(100, 60));
}

TEST(AssignmentTest, SmallProblemsAgreeWithBruteForce) {
  int too_small = 0;
  for (uint32_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = RandomProblem(seed, 6, 4, seed % 2 == 1);
    const int64_t fast_bytes = 2 + seed % 5;
    const std::optional<int64_t> slow_bytes =
        seed % 3 == 0 ? kAnySize : 3 + seed % 4;
    const PoolRequest request{.capacities = {fast_bytes, slow_bytes},
                              .uses = RandomUses(seed, 6)};
    std::optional<int64_t> most;
    for (uint32_t mask = 0; mask < 64; ++mask) {
      if (mask % 2 == 1 && problem.buffers[0].pinned_offset) continue;
      int64_t worth = 0;
      uint32_t needing_room = 0;
      for (size_t i = 0; i < 6; ++i) {
        const int64_t bytes = NeededBytes(problem.buffers[i]);
        worth += (mask >> i & 1) * bytes * request.uses[i];
        needing_room |= uint32_t{bytes > 0} << i;
      }
      if (worth > most &&
          FitsByForce(problem, mask & needing_room, fast_bytes) &&
          (!slow_bytes ||
           FitsByForce(problem, ~mask & needing_room, *slow_bytes))) {
        most = worth;
      }
    }

    const PoolPlacement placement = PlaceInPools(problem, request);

    ASSERT_TRUE(Obeys(problem, request, placement));
    ASSERT_EQ(placement.overflows, !most);
    ASSERT_EQ(placement.must_overflow, !most);
    too_small += !most;
    if (most) {
      ASSERT_EQ(WorthIn(problem, request, placement, 0), *most);
    }
  }
  EXPECT_GT(too_small, 10);
  EXPECT_LT(too_small, 100);
}

TEST(AssignmentTest, TheGreedyChoiceComesCloseToTheBest) {
  Worth greedy = 0;
  Worth best = 0;
  for (uint32_t seed = 0; seed < 20; ++seed) {
    const Problem problem = RandomProblem(seed, 18, 100, false);
    const std::vector<int64_t> uses = RandomUses(seed, 18);
    const AssignmentProblem assignment{
        problem,
        uses,
        {{.capacity_bytes = LivePeak(problem) / 2}, {}},
        std::vector<Ids>(2),
        AllOf(problem)};
    Packer packer(problem, Method::kSearch, {});
    greedy += assignment.WorthOf(IdsOf(
        FillPool(packer, assignment, 0, assignment.free, FillAim::kWorth)));
    best += assignment.WorthOf(
        IdsOf(AssignExactly(packer, assignment, 0).best->at(0)));
  }
  EXPECT_TRUE(greedy <= best);
  EXPECT_GT(static_cast<double>(greedy) / static_cast<double>(best), 0.96);
}

TEST(SplitTest, AChainUnderACapMakesTwoArenas) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  const Problem problem{{{.live = {0, 2}, .size_bytes = 3 * kGiB},
                         {.live = {1, 3}, .size_bytes = 3 * kGiB},
                         {.live = {2, 4}, .size_bytes = 3 * kGiB}}};

  EXPECT_THAT(SizesOf(PlaceInPools(problem, {.cap_bytes = 4 * kGiB})),
              ElementsAre(3 * kGiB, 3 * kGiB));
  EXPECT_THAT(SizesOf(PlaceInPools(problem, {.cap_bytes = 6 * kGiB})),
              ElementsAre(6 * kGiB));
}

TEST(SplitTest, SmallProblemsAgreeWithBruteForce) {
  int split = 0;
  for (uint32_t seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = RandomProblem(seed, 6, 5, false);
    const PoolRequest request{.cap_bytes = 5 + seed % 3};
    // For each set of buffers, the least total and then the fewest arenas.
    using Cost = std::pair<int64_t, size_t>;
    std::vector<Cost> best(64, {100, 0});
    best[0] = {};
    for (uint32_t part = 1; part < 64; ++part) {
      int64_t bytes = 1;
      while (bytes <= request.cap_bytes && !FitsByForce(problem, part, bytes)) {
        ++bytes;
      }
      if (bytes > request.cap_bytes) continue;
      for (uint32_t rest = 0; rest < 64; ++rest) {
        if ((rest & part) != 0) continue;
        best[rest | part] =
            std::min(best[rest | part],
                     Cost(best[rest].first + bytes, best[rest].second + 1));
      }
    }

    const PoolPlacement placement = PlaceInPools(problem, request);

    ASSERT_TRUE(Obeys(problem, request, placement));
    ASSERT_EQ(Cost(placement.total_bytes, placement.arenas.size()), best[63]);
    split += placement.arenas.size() > 1;
  }
  EXPECT_GT(split, 40);
}

TEST(PoolsTest, EveryCombinationIsValid) {
  for (uint32_t seed = 0; seed < 108; ++seed) {
    SCOPED_TRACE(seed);
    const int64_t count = seed % 5 == 0 ? 10 : 60;
    const Problem problem = RandomProblem(seed, count, 20, true);
    const int64_t peak = LivePeak(problem);
    PoolRequest request{.capacities = {peak / 2, peak / 4, kAnySize},
                        .uses = RandomUses(seed, count),
                        .method = static_cast<Method>(seed % 3),
                        .search = {.work_limit = kLittleWork}};
    if (seed / 3 % 2 == 1) request.cap_bytes = 100;
    if (seed / 6 % 3 == 1) request.capacities[2] = peak / 2;
    if (seed / 6 % 3 == 2) request.capacities[1] = kAnySize;
    if (seed / 18 % 2 == 1) request.search.budget_bytes = peak + peak / 4;
    request.pools.resize(count);
    for (uint32_t pool = 0; pool < 3; ++pool) request.pools[3 + pool] = pool;

    const PoolPlacement placement = PlaceInPools(problem, request);

    ASSERT_TRUE(Obeys(problem, request, placement));
    ASSERT_LE(placement.floor_bytes, placement.total_bytes);
    ASSERT_TRUE(placement.overflows || !placement.must_overflow);
  }
}

TEST(PoolsTest, ApartSharesNothingInAnyPool) {
  const Problem problem = RandomProblem(1, 60, 20, false);
  int64_t sum_bytes = 0;
  for (const Buffer& buffer : problem.buffers) sum_bytes += buffer.size_bytes;

  const PoolPlacement placement =
      PlaceInPools(problem, {.capacities = {90, kAnySize},
                             .cap_bytes = 40,
                             .method = Method::kApart});

  EXPECT_EQ(placement.total_bytes, sum_bytes);
}

TEST(PoolsTest, ThreadsDoNotChangeTheResult) {
  const Problem problem = RandomProblem(3, 200, 1000, false);
  const auto place = [&](unsigned threads) {
    const PoolPlacement placement = PlaceInPools(
        problem, {.capacities = {LivePeak(problem) / 3, kAnySize},
                  .cap_bytes = LivePeak(problem) / 4,
                  .search = {.work_limit = 50'000'000, .threads = threads}});
    return std::pair(placement.arena_of, placement.offsets);
  };

  EXPECT_EQ(place(1), place(3));
}

TEST(PoolsTest, AStopStillGivesAValidPlacement) {
  const Problem problem = RandomProblem(5, 40, 1000, false);
  const PoolRequest request{.capacities = {LivePeak(problem) / 3, kAnySize},
                            .cap_bytes = 1500,
                            .search = {.should_stop = [] { return true; }}};

  const PoolPlacement placement = PlaceInPools(problem, request);

  EXPECT_TRUE(Obeys(problem, request, placement));
  EXPECT_EQ(placement.end, SearchEnd::kStopped);
}

}  // namespace
}  // namespace memplan
