#include "planner/placement/place.h"

#include <gtest/gtest.h>

#include <numeric>

#include "tests/planner/placement/checks.h"

namespace memplan {
namespace {

TEST(PlaceTest, ChainReusesItsInput) {
  const Problem problem{
      {{.name = "input", .live = {0, 2}, .size_bytes = 256},
       {.name = "hidden", .live = {1, 3}, .size_bytes = 64},
       {.name = "output", .live = {2, 3}, .size_bytes = 192}}};

  const Placement placement = PlaceGreedyBySize(problem);

  EXPECT_TRUE(IsValid(problem, placement));
  EXPECT_EQ(placement.size_bytes, 320);
  EXPECT_TRUE(placement.optimal);
  EXPECT_EQ(PlaceApart(problem).size_bytes, 512);
  EXPECT_FALSE(PlaceApart(problem).optimal);
}

TEST(PlaceTest, AGapLendsItsBytes) {
  const Problem problem{{{.name = "owner",
                          .live = {0, 3},
                          .size_bytes = 100,
                          .gaps = {{{1, 2}, 0, 40}}},
                         {.name = "guest", .live = {1, 2}, .size_bytes = 60}}};
  EXPECT_EQ(PlaceGreedyBySize(problem).size_bytes, 100);
}

TEST(PlaceTest, WhatIsNeverLiveTakesNoRoom) {
  const Problem problem{{{.name = "a", .live = {1, 1}, .size_bytes = 100},
                         {.name = "b", .live = {0, 2}, .pinned_offset = 500}}};
  EXPECT_EQ(PlaceGreedyBySize(problem).size_bytes, 0);
}

TEST(PlaceTest, GreedyTakesTheLowestFreeOffsetLargestFirst) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    const Problem problem =
        RandomProblem(seed, 1 + seed % 25, 12, seed % 2 == 1);
    const auto& buffers = problem.buffers;
    std::vector<size_t> order(buffers.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater<>(), [&](size_t i) {
      return buffers[i].pinned_offset ? INT64_MAX : buffers[i].size_bytes;
    });
    std::vector<int64_t> expected(buffers.size());
    for (auto next = order.begin(); next != order.end(); ++next) {
      expected[*next] = buffers[*next].pinned_offset.value_or(0);
      while (std::any_of(order.begin(), next, [&](size_t other) {
        return Collide(problem, expected, *next, other);
      })) {
        expected[*next] += buffers[*next].alignment;
      }
    }
    ASSERT_EQ(PlaceGreedyBySize(problem).offsets, expected) << seed;
  }
}

TEST(PlaceTest, PlacingApartIsValid) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    const Problem problem =
        RandomProblem(seed, 1 + seed % 30, 100, seed % 2 == 1);
    ASSERT_TRUE(IsValid(problem, PlaceApart(problem))) << seed;
  }
}

}  // namespace
}  // namespace memplan
