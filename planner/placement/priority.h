// Which buffers belong low in the arena. All in integers, so that every machine
// ranks alike.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

// What twice the lifetime adds to a priority.
constexpr int64_t kDoubling = 1024;

// What a buffer's other properties add to its priority, on the same scale.
struct PriorityWeights {
  // For twice the size.
  int64_t size = 0;
  // For passing through the most loaded section rather than through empty ones.
  int64_t load = 0;
  // For being born a section earlier.
  int64_t earliness = 0;
};

// The standard fixes this engine's numbers, but no distribution's.
using Random = std::mt19937_64;

// In [0, count).
inline int64_t Below(Random& random, int64_t count) {
  return static_cast<int64_t>(random() % static_cast<uint64_t>(count));
}

// In [-spread, spread], more often near 0.
inline int64_t Noise(Random& random, int64_t spread) {
  const uint64_t bits = random();
  const auto sum = static_cast<int64_t>((bits & 0xFFFF) + (bits >> 48));
  return (sum - 0xFFFF) * spread / 0xFFFF;
}

// What the priorities of a part's buffers are made of.
class Traits {
 public:
  explicit Traits(const Part& part);

  std::vector<int64_t> Priorities(PriorityWeights weights) const;

 private:
  struct Trait {
    int32_t log_length = 0;
    int32_t log_size = 0;
    // Of the most loaded section that it passes; the part's peak is 2^20.
    int32_t load = 0;
    int32_t birth = 0;
  };

  std::vector<Trait> traits_;
};

}  // namespace memplan
