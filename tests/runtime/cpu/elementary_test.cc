#include "runtime/math/elementary.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace memplan::math {
namespace {

// The worst error, in units in the last place, over floats of every magnitude.
double WorstError(float (*approximate)(float), double (*exact)(double)) {
  double worst = 0;
  for (uint32_t bits = 0; bits < 0x7f800000; bits += 9973) {
    for (const float x : {BitCast<float>(bits), -BitCast<float>(bits)}) {
      const auto rounded = static_cast<float>(exact(x));
      if (approximate(x) == rounded) continue;
      const double unit = std::abs(rounded - std::nextafter(rounded, 0.0F));
      const double error =
          std::abs(approximate(x) - exact(x)) /
          std::max<double>(unit, std::numeric_limits<float>::denorm_min());
      if (std::isnan(error)) return error;
      worst = std::max(worst, error);
    }
  }
  return worst;
}

TEST(ElementaryTest, ExpIsWithinTwoUnits) {
  EXPECT_LE(WorstError(Exp, std::exp), 2);
}

TEST(ElementaryTest, TanhIsWithinTwoUnits) {
  EXPECT_LE(WorstError(Tanh, std::tanh), 2);
}

TEST(ElementaryTest, ErfIsWithinFourUnits) {
  EXPECT_LE(WorstError(Erf, std::erf), 4);
}

}  // namespace
}  // namespace memplan::math
