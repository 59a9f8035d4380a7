// The one-pass heuristics that give a part its first placements. They run
// whatever the limits on work and time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/part.h"
#include "planner/placement/priority.h"
#include "planner/placement/skyline.h"

namespace memplan {

enum class Fit : uint8_t { kSkyline, kFirst };

class Greedy {
 public:
  // Borrows `part`.
  explicit Greedy(const Part& part)
      : part_(part), traits_(part), skyline_(part) {}

  const Part& part() const { return part_; }
  const Traits& traits() const { return traits_; }

  // Returns the offsets and adds to `work`. kFirst ignores the ground.
  std::vector<int64_t> Place(Fit fit, std::span<const int64_t> priorities,
                             int64_t& work) const;

 private:
  const Part& part_;
  Traits traits_;
  Skyline skyline_;
};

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
