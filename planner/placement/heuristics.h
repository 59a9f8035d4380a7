// The one-pass heuristics that give a part its first placements. They run
// whatever the limits on work and time.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

enum class Heuristic : uint8_t {
  kSkyline,
  kSlots,
  // First fit in these orders.
  kBySize,
  kByArea,
  kByLength,
  kByHint,
};

// For buffers of about one size, such as the pages of a cache: offsets in the
// fewest slots, each as large as its largest buffer. Optimal if all sizes are
// equal. Of all constraints, obeys only alignments.
std::vector<int64_t> FillSlots(const Part& part);

// Those to try when the skyline falls short of the bound.
std::vector<Heuristic> FallbackHeuristics(const Part& part);

// Returns valid offsets, or none if a fallback proves too slow, and adds
// to `work`.
std::vector<int64_t> RunHeuristic(const Part& part, Heuristic heuristic,
                                  int64_t& work);

}  // namespace memplan
