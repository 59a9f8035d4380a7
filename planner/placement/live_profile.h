#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// The bytes live at each step, under changes that each take logarithmic time.
// Steps that it does not have are ignored.
class LiveProfile {
 public:
  // With nothing live.
  explicit LiveProfile(size_t steps);
  explicit LiveProfile(std::span<const int64_t> bytes);

  void Add(Lifetime steps, int64_t bytes);
  // The lowest number there is, for an empty range.
  int64_t Peak(Lifetime steps) const;
  // At least 0.
  int64_t Peak() const { return cells_[1].peak; }

 private:
  struct Cell {
    // To all steps below it.
    int64_t added = 0;
    // Without what the cells above it have added.
    int64_t peak = 0;
  };

  Lifetime Clamp(Lifetime steps) const;
  void Raise(size_t cell, int64_t bytes);
  void Gather(size_t cell);

  int64_t steps_;
  // A complete binary tree with its root at 1 and the steps from `leaves_` on,
  // between two places that stay unused.
  size_t leaves_;
  std::vector<Cell> cells_;
};

}  // namespace memplan
