#pragma once

#include "schema/plan_generated.h"

namespace memplan {

// In a `safe` kAttention, an element of the mask that is this or less takes the
// score's place. An ordinary score that was added to it would be lost in
// rounding anyway; a NaN or a huge one would not.
inline constexpr double kReplacesScore = -1e30;

// Whether a row of kAttention whose weights add up to `sum` is zeros.
template <typename T>
constexpr bool IsZeroed(fb::RowGuard guard, T sum) {
  if (guard == fb::RowGuard::kNans) return !(sum > 0);
  return guard == fb::RowGuard::kHidden && sum == 0;
}

}  // namespace memplan
