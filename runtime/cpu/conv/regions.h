// A convolution's outputs, divided into regions in which all of them have the
// same taps of the filter on the input. For a 3 x 3 window with padding:
//
//   a b b b c      The taps of a region are one list of offsets, so no patch is
//   d e e e f      gathered and no padding is multiplied. A transposed
//   g h h h i      convolution has such regions for each phase of its stride.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "runtime/cpu/boxes.h"

namespace memplan::cpu {

// A region's extent along one axis.
struct AxisRegion {
  math::Progression outputs;
  math::Progression taps;
  // What the first output's first tap reads, and how that moves with each
  // output and with each tap.
  int64_t input = 0;
  int64_t output_step = 0;
  int64_t tap_step = 0;
};

// Splits `whole`, some of whose taps may miss the input, where those change.
template <typename Visitor>
void SplitAtEdges(const AxisRegion& whole, int64_t inputs,
                  const Visitor& visit) {
  const auto taps_of = [&](int64_t output) {
    const int64_t origin = whole.input + output * whole.output_step;
    return math::StepsWithin(whole.tap_step > 0 ? origin : inputs - 1 - origin,
                             std::abs(whole.tap_step), whole.taps.count,
                             {0, inputs});
  };
  const int64_t highest =
      whole.input +
      std::max<int64_t>((whole.taps.count - 1) * whole.tap_step, 0);
  for (int64_t first = 0, end = 0; first < whole.outputs.count; first = end) {
    const math::Interval taps = taps_of(first);
    end = first + 1;
    if (whole.taps.count == 0) {
      end = whole.outputs.count;
    } else if (taps.size() == whole.taps.count) {
      end = math::StepsWithin(highest, whole.output_step, whole.outputs.count,
                              {0, inputs})
                .end;
    } else {
      for (; end < whole.outputs.count; ++end) {
        const math::Interval next = taps_of(end);
        if (next.begin != taps.begin || next.end != taps.end) break;
      }
    }
    AxisRegion part = whole;
    part.outputs.first += first * whole.outputs.step;
    part.outputs.count = end - first;
    part.taps.first += taps.begin * whole.taps.step;
    part.taps.count = taps.size();
    part.input += first * whole.output_step + taps.begin * whole.tap_step;
    if (taps.size() == 0) part.input = part.output_step = 0;
    visit(part);
  }
}

// Whether regions end where taps begin to miss the input.
enum class Edges : uint8_t { kSplit, kIgnored };

// Calls visit(region) for those that make up `outputs`.
template <Edges E, typename Visitor>
void ForEachAxisRegion(const math::WindowAxis& axis, bool transposed,
                       math::Interval outputs, const Visitor& visit) {
  const auto visit_phase = [&](const AxisRegion& whole) {
    if constexpr (E == Edges::kSplit) {
      SplitAtEdges(whole, axis.input, visit);
    } else {
      visit(whole);
    }
  };
  if (!transposed) {
    return visit_phase({{outputs.begin, 1, outputs.size()},
                        {0, 1, axis.taps},
                        outputs.begin * axis.stride - axis.pad_before,
                        axis.stride,
                        axis.dilation});
  }
  // Tap t joins input i to output i * stride + t * dilation - pad_before.
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  const int64_t period = axis.stride / common;
  const int64_t phases = std::min(axis.stride, outputs.size());
  for (int64_t first = outputs.begin; first < outputs.begin + phases; ++first) {
    const auto distance = [&](int64_t tap) {
      return first + axis.pad_before - tap * axis.dilation;
    };
    int64_t tap = 0;
    while (tap < axis.taps && distance(tap) % axis.stride != 0) ++tap;
    visit_phase(
        {{first, axis.stride, DivideUp(outputs.end - first, axis.stride)},
         {tap, period, DivideUp(axis.taps - tap, period)},
         distance(tap) / axis.stride,
         1,
         -axis.dilation / common});
  }
}

using Region = std::array<AxisRegion, kBoxAxes>;

template <Edges E = Edges::kSplit, typename Visitor>
void ForEachRegion(const math::Windows& windows, bool transposed,
                   const Box& box, const Visitor& visit) {
  const AxisRegion images{
      {box[0].begin, 1, box[0].size()}, {}, box[0].begin, 1};
  ForEachAxisRegion<E>(
      windows[0], transposed, box[1], [&](const AxisRegion& d) {
        ForEachAxisRegion<E>(
            windows[1], transposed, box[2], [&](const AxisRegion& h) {
              ForEachAxisRegion<E>(
                  windows[2], transposed, box[3],
                  [&](const AxisRegion& w) { visit({images, d, h, w}); });
            });
      });
}

// Of one walker's rows from its first, where an element has so many bytes.
template <int N>
void ListOffsets(const IndexSpace<N>& rows, int walker, int64_t bytes,
                 int64_t* offsets) {
  const int64_t inner = rows.inner_strides()[walker] * bytes;
  int64_t done = rows.shape[rows.rank - 1];
  for (int64_t j = 0; j < done; ++j) offsets[j] = j * inner;
  for (int axis = rows.rank - 1; axis-- > 0; done *= rows.shape[axis]) {
    const int64_t step = rows.strides[axis][walker] * bytes;
    for (int64_t i = 1; i < rows.shape[axis]; ++i) {
#pragma omp simd
      for (int64_t j = 0; j < done; ++j) {
        offsets[i * done + j] = offsets[j] + i * step;
      }
    }
  }
}

// Each begins at the channel of some first column. A bias has no strides but
// its channels'.
struct Frame {
  Image x;
  Image sums;
  Image bias;
  Image addend;
};

// How a filter's terms are numbered. Axis 0 is the input channels, and the
// others are those of a box.
struct TermOrder {
  int64_t channels = 0;
  // Outermost first.
  std::array<int, kBoxAxes> axes{};
  // By axis, the terms that one step passes.
  std::array<int64_t, kBoxAxes> steps{};
};

inline constexpr int64_t kMaxRegionRows = 4 * kTileRows;

// Describes a region to the kernels. What it gives lasts until it is next
// asked.
class RegionTables {
 public:
  // Sets the product's rows, left operand and stretches, for the terms in
  // `chunk`, `word` at a time.
  Destination Describe(const Frame& frame, const Region& region,
                       const TermOrder& order, Interval chunk, int64_t word,
                       PanelProduct& product);

 private:
  static constexpr int kImages = 3;

  void ListStretches(const Image& x, const Region& region,
                     const TermOrder& order, Interval chunk, int64_t word,
                     PanelProduct& product);

  std::array<std::array<int64_t, kMaxRegionRows>, kImages> offsets_;
  std::array<Stretch, kTileDepth> stretches_;
};

}  // namespace memplan::cpu
