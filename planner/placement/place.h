// Placements that take no search.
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

// Shares nothing.
Placement PlaceApart(const Problem& problem);

// The largest buffer first, each at the lowest offset that is free.
Placement PlaceGreedyBySize(const Problem& problem);

struct FirstFitOptions {
  // A buffer goes to its hint if that is free.
  bool hints = false;
  // Dense problems take up to the square of their size. Past this, there is no
  // result.
  int64_t work_limit = INT64_MAX;
};

// Buffers one after another, each at the lowest offset that is free: pinned
// ones first, then those of higher priority. Obeys every kind of constraint.
// Returns the offsets and adds to `work`.
std::vector<int64_t> FirstFit(const Problem& problem,
                              std::span<const int64_t> priorities,
                              FirstFitOptions options, int64_t& work);

}  // namespace memplan
