#include "planner/build/tap_blocks.h"

#include <algorithm>

namespace memplan {
namespace {

// A factor of 8/3 repeats itself after three runs.
constexpr size_t kMostPhases = 8;

Tensor WithRepeats(const Tensor& runs, size_t axis, int64_t repeat,
                   int64_t stride) {
  Tensor view = Unsqueeze(runs, axis + 1);
  view.shape[axis + 1] = repeat;
  view.strides[axis + 1] = stride;
  return view;
}

}  // namespace

Tensor TapBlock::InResult(const Tensor& y, size_t axis) const {
  return WithRepeats(Slice(y, axis, first, count, period), axis, repeat,
                     y.strides[axis]);
}

Tensor TapBlock::InInput(const Tensor& x, size_t axis, int64_t place) const {
  return WithRepeats(Slice(x, axis, place, count, advance), axis, repeat, 0);
}

std::optional<std::vector<TapBlock>> FindTapBlocks(
    llvm::ArrayRef<int32_t> places, int64_t results) {
  const auto reads_further = [&](int64_t from, int64_t to, int64_t advance) {
    for (int64_t tap = 0; tap < std::ssize(places); tap += results) {
      if (places[tap + to] - places[tap + from] != advance) return false;
    }
    return true;
  };
  std::vector<TapBlock> runs;
  for (int64_t i = 0; i < results; ++i) {
    if (i > 0 && reads_further(i - 1, i, 0)) {
      ++runs.back().repeat;
    } else {
      runs.push_back({i});
    }
  }
  const auto join = [&](TapBlock& block, const TapBlock& run) {
    const int64_t last = block.first + (block.count - 1) * block.period;
    const int64_t advance =
        block.count > 1 ? block.advance : places[run.first] - places[last];
    if (run.repeat != block.repeat ||
        !reads_further(last, run.first, advance) ||
        (block.count > 1 && run.first - last != block.period)) {
      return false;
    }
    block = {block.first, block.repeat, block.count + 1, run.first - last,
             advance};
    return true;
  };
  std::optional<std::vector<TapBlock>> best;
  for (size_t phases = 1; phases <= std::min(kMostPhases, runs.size());
       ++phases) {
    std::vector<TapBlock> blocks;
    for (size_t phase = 0; phase < phases; ++phase) {
      for (size_t i = phase; i < runs.size(); i += phases) {
        if (i == phase || !join(blocks.back(), runs[i]))
          blocks.push_back(runs[i]);
      }
    }
    if (blocks.size() < (best ? best->size() : kMostTapBlocks + 1))
      best = std::move(blocks);
  }
  return best;
}

}  // namespace memplan
