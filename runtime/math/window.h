// Which inputs the sliding window of a convolution or a pool covers.
#pragma once

#include <cstdint>

#include "runtime/math/function.h"
#include "runtime/math/index.h"

namespace memplan::math {

// Places [begin, end), with begin <= end.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  MEMPLAN_HOST_DEVICE int64_t size() const { return end - begin; }
};

// The i in [0, count) for which origin + i * step lies in `bounds`.
MEMPLAN_HOST_DEVICE inline Interval StepsWithin(int64_t origin, int64_t step,
                                                int64_t count,
                                                Interval bounds) {
  const auto steps_to = [=](int64_t place) {
    if (place <= origin) return int64_t{0};
    return Minimum(step == 1 ? place - origin : DivideUp(place - origin, step),
                   count);
  };
  return {steps_to(bounds.begin), steps_to(bounds.end)};
}

// Places first, first + step, and so on.
struct Progression {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;
};

// Input and output places that one tap of a filter joins, in pairs.
struct TapPairs {
  int64_t input = 0;
  int64_t output = 0;
  int64_t count = 0;
};

// One spatial axis. The defaults are those of an axis that is not there.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;

  // The inputs under a pool's window at an output. Adaptive pooling reads only
  // `input` and `output`.
  MEMPLAN_HOST_DEVICE Progression Inputs(fb::Pooling pooling,
                                         int64_t place) const {
    if (pooling == fb::Pooling::kAdaptiveAverage) {
      const int64_t first = place * input / output;
      return {first, 1, DivideUp((place + 1) * input, output) - first};
    }
    const int64_t origin = place * stride - pad_before;
    const Interval inside = StepsWithin(origin, dilation, taps, {0, input});
    return {origin + inside.begin * dilation, dilation, inside.size()};
  }

  // The outputs whose windows span an input. With a dilation, some miss it.
  MEMPLAN_HOST_DEVICE Interval Outputs(int64_t place) const {
    return StepsWithin(-pad_before, stride, output,
                       {place - (taps - 1) * dilation, place + 1});
  }

  MEMPLAN_HOST_DEVICE Interval AdaptiveOutputs(int64_t place) const {
    return {place * output / input, DivideUp((place + 1) * output, input)};
  }

  // How many of an output's taps fall on the input or its padding.
  MEMPLAN_HOST_DEVICE int64_t PaddedTaps(int64_t place) const {
    return StepsWithin(place * stride, dilation, taps,
                       {0, pad_before + input + pad_after})
        .size();
  }

  // The pairs of `tap` whose output is in `outputs`. From one to the next, the
  // input moves by `stride` and the output by 1; the reverse if transposed.
  MEMPLAN_HOST_DEVICE TapPairs Pairs(int64_t tap, Interval outputs,
                                     bool transposed) const {
    const int64_t shift = tap * dilation - pad_before;
    if (transposed) {
      const Interval i = StepsWithin(shift, stride, input, outputs);
      return {i.begin, shift + i.begin * stride, i.size()};
    }
    const int64_t origin = shift + outputs.begin * stride;
    const Interval i = StepsWithin(origin, stride, outputs.size(), {0, input});
    return {origin + i.begin * stride, outputs.begin + i.begin, i.size()};
  }
};

// Depth, height and width. Images with fewer axes lack the first ones.
inline constexpr int kSpatialAxes = 3;

}  // namespace memplan::math
