// Depthwise convolution of a channels-last image, a strip of a few columns at a
// time. An input is loaded once for all the outputs of a line that read it.
#pragma once

#include <cstdint>

#include "runtime/cpu/gemm.h"
#include "runtime/math/window.h"

namespace memplan::cpu {

inline constexpr int64_t kStripWidth = 8;

// The bias and the addend's data may be null.
struct Strip {
  ImageRows x;
  ImageRows filter;
  const std::byte* bias;
  ImageRows addend;
  ImageRows y;
  Bounds bounds;
  math::WindowAxis down;
  math::WindowAxis across;
  // Of y.
  math::Interval lines;
  math::Interval columns;
  int64_t channels;
};

using StripKernel = void (*)(const Strip& strip);

// For an undilated window of this width and stride. Null if there is none,
// which is the same on every processor.
StripKernel SlidingKernel(int64_t taps, int64_t stride);

}  // namespace memplan::cpu
