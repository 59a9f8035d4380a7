// Finds the regular parts of a resize, which strided views can express. Unlike
// a gather's indices, those tell the planner which rows a result needs.
#pragma once

#include <optional>
#include <vector>

#include "planner/ir/tensor.h"

namespace memplan {

// Along one axis, `count` runs of `repeat` results, `period` apart, from result
// `first` on. The results of a run read the same places of the input, and each
// run reads `advance` further on than the one before.
struct TapBlock {
  int64_t first = 0;
  int64_t repeat = 1;
  int64_t count = 1;
  int64_t period = 1;
  int64_t advance = 0;

  // In both, `axis` becomes [count, repeat].
  Tensor InResult(const Tensor& y, size_t axis) const;
  // `place` is one that the first result reads.
  Tensor InInput(const Tensor& x, size_t axis, int64_t place) const;
};

inline constexpr size_t kMostTapBlocks = 24;

// `places` is [taps, results]. Nothing if it takes more than kMostTapBlocks.
std::optional<std::vector<TapBlock>> FindTapBlocks(
    llvm::ArrayRef<int32_t> places, int64_t results);

}  // namespace memplan
