#include "runtime/cpu/conv/strips.h"
#include "runtime/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/depthwise.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/columns.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE::products {
namespace {

// Adds one line of the window. Of the columns under the strip, those with a bit
// in `inside` exist, and the first of them is at `x`.
template <int Taps, int Stride>
HWY_INLINE void AddLine(const std::byte* x, int64_t pitch, uint32_t inside,
                        const Vector (&weights)[Taps], const Part& part,
                        Vector (&sums)[kStripWidth]) {
#pragma GCC unroll 32
  for (int j = 0; j < (kStripWidth - 1) * Stride + Taps; ++j) {
    if (HWY_UNLIKELY((inside >> j & 1) == 0)) continue;
    const Vector input = part.Load(x);
    x += pitch;
#pragma GCC unroll 8
    for (int i = 0; i < kStripWidth; ++i) {
      const int tap = j - i * Stride;
      if (tap >= 0 && tap < Taps) {
        sums[i] = hn::MulAdd(input, weights[tap], sums[i]);
      }
    }
  }
}

template <int Taps, int Stride>
void SlideDown(const Strip& strip) {
  const Strip s = strip;
  const int64_t width = s.columns.size();
  const int64_t origin = s.columns.begin * Stride - s.across.pad_before;
  const math::Interval inputs = math::StepsWithin(
      origin, 1, (width - 1) * Stride + Taps, {0, s.across.input});
  const uint32_t inside = (1U << inputs.end) - (1U << inputs.begin);
  const Vector low = Splat(s.bounds.low);
  const Vector high = Splat(s.bounds.high);
  for (int64_t line = s.lines.begin; line < s.lines.end; ++line) {
    const int64_t top = line * s.down.stride - s.down.pad_before;
    const math::Interval taps = math::StepsWithin(
        top, s.down.dilation, inside != 0 ? s.down.taps : 0, {0, s.down.input});
    for (int64_t c = 0; c < s.channels; c += kLanes) {
      const Part part(s.channels - c);
      const int64_t left = c * int64_t{sizeof(float)};
      const Vector bias =
          s.bias != nullptr ? part.Load(s.bias + left) : hn::Zero(Floats());
      Vector sums[kStripWidth];
#pragma GCC unroll 8
      for (Vector& sum : sums) sum = bias;
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
        Vector weights[Taps];
#pragma GCC unroll 8
        for (int j = 0; j < Taps; ++j) {
          weights[j] = part.Load(s.filter.At(tap, j, left));
        }
        AddLine<Taps, Stride>(
            s.x.At(top + tap * s.down.dilation, origin + inputs.begin, left),
            s.x.across, inside, weights, part, sums);
      }
      const auto start = [&](const ImageRows& image) {
        return image.At(line, s.columns.begin, left);
      };
      if (s.addend.data != nullptr) {
#pragma GCC unroll 8
        for (int i = 0; i < kStripWidth; ++i) {
          if (i < width)
            sums[i] += part.Load(start(s.addend) + i * s.addend.across);
        }
      }
      int64_t offset = 0;
      std::byte* const y = start(s.y);
#pragma GCC unroll 8
      for (int i = 0; i < kStripWidth; ++i, offset += s.y.across) {
        if (i < width) part.Store(Clamped(sums[i], low, high), y + offset);
      }
    }
  }
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE::products

namespace memplan::cpu::HWY_NAMESPACE {
StripKernel FindSlidingKernel(int64_t taps, int64_t stride) {
  using products::SlideDown;
  constexpr StripKernel kKernels[3][2] = {{SlideDown<3, 1>, SlideDown<3, 2>},
                                          {SlideDown<5, 1>, SlideDown<5, 2>},
                                          {SlideDown<7, 1>, SlideDown<7, 2>}};
  const bool known = (taps == 3 || taps == 5 || taps == 7) && stride <= 2;
  return known ? kKernels[taps / 2 - 1][stride - 1] : nullptr;
}
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {
StripKernel SlidingKernel(int64_t taps, int64_t stride) {
  return MEMPLAN_DISPATCH(FindSlidingKernel)(taps, stride);
}
}  // namespace memplan::cpu
#endif
