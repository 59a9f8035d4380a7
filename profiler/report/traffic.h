#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// For each entry point, what a rank sends in one call. Over N members, an
// all-gather or a reduce-scatter sends (N - 1) / N of its larger operand and an
// all-reduce twice that, as a ring does. Nothing where an opaque operator might
// send as well.
std::vector<std::optional<int64_t>> CountSentBytes(const Plan& plan,
                                                   const Program& program);

}  // namespace memplan
