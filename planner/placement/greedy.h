// Valid placements of a part in one pass.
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

}  // namespace memplan
