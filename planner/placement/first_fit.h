// Buffers one after another, each at the lowest offset that is free.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

struct FirstFitOptions {
  // A buffer goes to its hint if that is free.
  bool hints = false;
  // Dense problems take up to the square of their size. Past this, there is no
  // result.
  int64_t work_limit = INT64_MAX;
};

// Pinned buffers go first, then those of higher priority. Obeys every kind of
// constraint. Returns the offsets and adds to `work`.
std::vector<int64_t> FirstFit(const Problem& problem,
                              std::span<const int64_t> priorities,
                              FirstFitOptions options, int64_t& work);

}  // namespace memplan
