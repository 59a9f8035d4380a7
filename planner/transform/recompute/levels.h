#pragma once

#include <cstdint>
#include <vector>

namespace memplan::recompute {

// A row of byte counts, all 0 at first. Each operation takes logarithmic time.
class Levels {
 public:
  explicit Levels(uint32_t count);

  void Add(uint32_t begin, uint32_t end, int64_t bytes);

  // The lowest number there is, for an empty range.
  int64_t Highest(uint32_t begin, uint32_t end) const;

 private:
  void Raise(uint32_t node, int64_t bytes);
  void Gather(uint32_t node);

  // A complete binary tree with its root at 1 and the row from `leaves_` on,
  // between two places that stay unused.
  uint32_t leaves_;
  // To all of a subtree.
  std::vector<int64_t> added_;
  // Within a subtree, without what was added above it.
  std::vector<int64_t> highest_;
};

}  // namespace memplan::recompute
