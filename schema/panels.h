// How a product's `packed` weight lies in memory.
//
// Its view says where the elements would lie unpacked: each output's `depth`
// weights together, one output after another. Packing cuts each group's outputs
// into panels of kPanelWidth, the last of which may be narrower, and transposes
// each panel where it lies, in words of four bytes:
//
//   output 0: a0 a1 a2          a0 b0 | a1 b1 | a2 b2
//   output 1: b0 b1 b2    ->
//
// So a kernel reads a panel in order, with a vector across its outputs, and the
// weight keeps its size. The width is the same for every processor.
#pragma once

#include <cstdint>

#include "schema/layout.h"

namespace memplan {

inline constexpr int64_t kPanelWidth = 64;
inline constexpr int64_t kPanelWordBytes = 4;

// Whether the view is dense, with the axis `outputs` outermost and whole words
// for each.
inline bool CanHoldPanels(const Layout& weight, size_t outputs) {
  const int64_t count = ElementCount(weight.shape);
  if (count == 0) return false;
  const int64_t depth = count / weight.shape[outputs];
  return IsDense(weight) &&
         (weight.shape[outputs] == 1 || weight.strides[outputs] == depth) &&
         depth * ElementBytes(weight.dtype) % kPanelWordBytes == 0;
}

struct PanelLayout {
  // Of one group.
  int64_t outputs = 1;
  int64_t depth = 1;
  // Elements in a word.
  int64_t word = 1;

  // Of the element that would lie at `offset` unpacked.
  constexpr int64_t PackedOffset(int64_t offset) const {
    const int64_t output = offset / depth;
    const int64_t k = offset % depth;
    const int64_t column = output % outputs % kPanelWidth;
    const int64_t left = outputs - output % outputs + column;
    const int64_t width = left < kPanelWidth ? left : kPanelWidth;
    return (output - column) * depth + (k / word * width + column) * word +
           k % word;
  }
};

}  // namespace memplan
