#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// Each function keeps pinned buffers where they are, even if they collide.
struct Placement {
  // One for each buffer.
  std::vector<int64_t> offsets;
  int64_t size_bytes = 0;
  // No smaller placement exists.
  bool optimal = false;
};

// The size of the arena that these offsets need.
int64_t Height(const Problem& problem, std::span<const int64_t> offsets);

// The placement that these offsets make.
Placement PlaceAt(const Problem& problem, std::vector<int64_t> offsets);

// Shares nothing.
Placement PlaceApart(const Problem& problem);

// The largest buffer first, each at the lowest offset that is free.
Placement PlaceGreedyBySize(const Problem& problem);

}  // namespace memplan
