// Which addresses are taken when.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// Addresses [low, high).
struct Range {
  int64_t low = 0;
  int64_t high = 0;
};

// Finds free room among the buffers placed so far. A query looks at a
// logarithmic number of sets, in which neighbouring buffers have merged.
class Occupancy {
 public:
  // Only these buffers may be passed to the functions below.
  explicit Occupancy(std::span<const Buffer> buffers);

  void Insert(const Buffer& buffer, int64_t offset);

  // The lowest aligned offset from `from` on at which the buffer meets nothing
  // inserted and nothing in `avoid`, which is sorted by `low`.
  int64_t LowestFit(const Buffer& buffer, int64_t from,
                    std::span<const Range> avoid) const;

  // Elementary steps so far.
  int64_t work() const { return work_; }

 private:
  // Sorted, and neither overlapping nor touching.
  using RangeSet = std::vector<Range>;

  // The tree's leaves [first, last) for the births within the lifetime.
  std::pair<size_t, size_t> Leaves(Lifetime live) const;

  // Two pieces overlap in time when one is live at the other's birth. So both
  // trees have a leaf for each time of birth, and node i has children 2i and
  // 2i + 1. `covering_` holds a piece in the nodes that tile its lifetime, and
  // `born_` in all those above its birth, as high as any query can reach.
  std::vector<int64_t> births_;
  std::vector<RangeSet> covering_;
  std::vector<RangeSet> born_;
  int levels_ = 0;
  mutable int64_t work_ = 0;
};

}  // namespace memplan
