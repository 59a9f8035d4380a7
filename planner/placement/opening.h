// A part's first placements, which are made whatever the limits.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

enum class Opening : uint8_t {
  kSkyline,
  kSlots,
  // First fit in these orders.
  kBySize,
  kByArea,
  kByLength,
  kByHint,
};

// Those to try when the skyline falls short of the bound.
std::vector<Opening> FurtherOpenings(const Part& part);

// Returns valid offsets, or none if a further opening proves too slow, and adds
// to `work`.
std::vector<int64_t> Open(const Part& part, Opening opening, int64_t& work);

}  // namespace memplan
