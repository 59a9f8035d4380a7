// What a stretch would need, in memory and time, for any size of slice.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/transform/tile/stretch.h"

namespace memplan {

// A result that takes the place of a value which the loop uses up, slice by
// slice.
struct TileAlias {
  StorageId result{};
  StorageId source{};
};

std::vector<TileAlias> FindTileAliases(const Stretch& stretch);

struct StretchCost {
  // The most that is live before and after the loop.
  int64_t outside_bytes = 0;
  // Live throughout the loop.
  int64_t whole_bytes = 0;
  // The peak of the storages that shrink with the slice, were it everything.
  int64_t sliced_bytes = 0;
  int64_t units = 1;
  // More would leave kernels waiting for memory.
  int64_t efficient_slices = 1;
  // What each slice adds to the time, as bytes that it reads again.
  double overhead_bytes = 0;

  // With slices of `count` units. Leaves out their rounding to the alignment.
  int64_t PeakBytes(int64_t count) const;
};

StretchCost CostOf(const Stretch& stretch);

}  // namespace memplan
