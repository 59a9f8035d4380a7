#include "planner/placement/live_profile.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace memplan {
namespace {

TEST(LiveProfileTest, AgreesWithAPlainRow) {
  std::mt19937 random(1);
  const auto below = [&](int64_t n) {
    return static_cast<int64_t>(random() % n);
  };
  for (int64_t count = 1; count < 20; ++count) {
    std::vector<int64_t> row(count);
    for (int64_t& bytes : row) bytes = below(50);
    LiveProfile profile(row);
    for (int round = 0; round < 200; ++round) {
      const int64_t begin = below(count);
      const int64_t end = begin + 1 + below(count - begin);
      ASSERT_EQ(profile.Peak({begin, end}),
                *std::max_element(row.begin() + begin, row.begin() + end));
      ASSERT_EQ(profile.Peak(), std::max<int64_t>(std::ranges::max(row), 0));
      const int64_t bytes = below(21) - 10;
      profile.Add({begin, end}, bytes);
      for (int64_t i = begin; i < end; ++i) row[i] += bytes;
    }
  }
}

TEST(LiveProfileTest, IgnoresStepsThatItDoesNotHave) {
  LiveProfile profile(2);
  profile.Add({1, 9}, 5);
  profile.Add({2, 9}, 7);
  profile.Add({-3, 1}, 2);
  EXPECT_EQ(profile.Peak({-1, 1}), 2);
  EXPECT_EQ(profile.Peak({0, 9}), 5);
  EXPECT_EQ(profile.Peak(), 5);
}

}  // namespace
}  // namespace memplan
