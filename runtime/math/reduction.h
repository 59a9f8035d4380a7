// Reductions as an identity, a map and an associative combination, so that a
// kernel may group the elements in any way.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/math/function.h"

namespace memplan::math {

// kMean and kVariance are built from kSum and kNorm2, and kArgMax and kArgMin
// from Beats. kNorm2 leaves the root to its caller.
template <fb::Reduction R, typename T>
struct Reducer {
  using Kind = fb::Reduction;

  MEMPLAN_HOST_DEVICE static T Identity() {
    if constexpr (R != Kind::kMax && R != Kind::kMin) {
      return R == Kind::kProd || R == Kind::kAll ? 1 : 0;
    } else if constexpr (std::is_integral_v<T>) {
      return R == Kind::kMax ? INT64_MIN : INT64_MAX;
    } else {
      return R == Kind::kMax ? -INFINITY : INFINITY;
    }
  }

  MEMPLAN_HOST_DEVICE static T Map(T x) {
    if constexpr (R == Kind::kAny || R == Kind::kAll) return x != 0 ? 1 : 0;
    return R == Kind::kNorm2 ? Mul(x, x) : x;
  }

  MEMPLAN_HOST_DEVICE static T Combine(T a, T b) {
    if constexpr (R == Kind::kMax || R == Kind::kAny) return Maximum(a, b);
    if constexpr (R == Kind::kMin || R == Kind::kAll) return Minimum(a, b);
    return R == Kind::kProd ? Mul(a, b) : Add(a, b);
  }
};

// Whether `later` displaces `best` as the first maximum or minimum. NaN counts
// as the extreme in both directions.
template <typename T>
MEMPLAN_HOST_DEVICE inline bool Beats(T later, T best, bool maximum) {
  return !IsNan(best) && !(maximum ? later <= best : later >= best);
}

struct Moments {
  double mean = 0;
  double squares = 0;  // The sum of squared deviations from it.
};

// From the sum of squared deviations from the mean.
MEMPLAN_HOST_DEVICE inline double Variance(double squares, int64_t count,
                                           double correction) {
  return squares / Maximum(static_cast<double>(count) - correction, 0.0);
}

}  // namespace memplan::math
