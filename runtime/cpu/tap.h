// What one tap of a convolution's filter reads for a tile of output positions.
// It is the same for every channel, so it is worked out once for many.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/image.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {

struct ConvGeometry {
  Windows windows;
  SpatialStrides x_strides;
  bool transposed = false;
  // Whether each channel of x is one array.
  bool dense_planes = false;
};

class Tap {
 public:
  // `tap` and `positions` count in C order. At most kTileColumns positions.
  Tap(const ConvGeometry& geometry, int64_t tap, math::Interval positions);

  // sums[p] += weight * (what position p reads from the channel at `plane`).
  // T is float or double.
  template <typename T>
  void Accumulate(const Row& plane, T weight, T* sums) const;

  // values[p] = the same, unweighted. Those that read padding must be zero.
  template <typename T>
  void Gather(const Row& plane, T* values) const;

 private:
  // Evenly spaced positions that read evenly spaced inputs.
  struct Stretch {
    int64_t position;
    int64_t offset;
    int64_t count;
  };

  void Add(Stretch stretch, bool may_merge);
  template <bool Adds, typename T>
  void Apply(const Row& plane, T weight, T* sums) const;

  int64_t position_step_;
  int64_t offset_step_;
  int64_t stretch_count_ = 0;
  std::array<Stretch, kTileColumns> stretches_;
  // Zero for positions within a stretch that read padding. Rows of small images
  // are too short for vectors, so stretches run on across their ends.
  alignas(64) std::array<int32_t, kTileColumns> keep_;
};

}  // namespace memplan::cpu
