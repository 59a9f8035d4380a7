#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// The bytes live at each node, under changes that each take logarithmic time.
class LiveProfile {
 public:
  explicit LiveProfile(std::span<const int64_t> bytes);

  // An empty range changes nothing.
  void Add(Lifetime nodes, int64_t bytes) { Add(1, all_, nodes, bytes); }
  // The range must not be empty.
  int64_t Peak(Lifetime nodes) const { return Peak(1, all_, nodes); }
  int64_t Peak() const { return Peak(all_); }

 private:
  // A segment tree: cell i has the halves 2i and 2i + 1.
  struct Cell {
    // To the whole of its range.
    int64_t added = 0;
    // Without what the cells above it have added.
    int64_t peak = 0;
  };

  void Add(size_t cell, Lifetime range, Lifetime nodes, int64_t bytes);
  int64_t Peak(size_t cell, Lifetime range, Lifetime nodes) const;

  Lifetime all_;
  std::vector<Cell> cells_;
};

}  // namespace memplan
