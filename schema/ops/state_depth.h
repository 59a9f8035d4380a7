#pragma once

#include <cstdint>

namespace memplan {

// The most features of a kLinearAttention's keys. On a GPU, one warp's
// registers then hold a column of the state.
inline constexpr int64_t kMaxStateDepth = 512;

}  // namespace memplan
