#pragma once

#include <array>

#include "schema/layout.h"
#include "schema/limits.h"

namespace memplan {

// Calls `visit(byte_offset, size_bytes)` for each run of adjacent elements of a
// view, in C order. Offsets count from its element [0, ..., 0].
template <typename Visit>
void ForEachByteRun(const Layout& layout, Visit visit) {
  if (ElementCount(layout.shape) == 0) return;
  size_t outer = layout.rank();
  int64_t run = 1;
  while (outer > 0 &&
         (layout.shape[outer - 1] == 1 || layout.strides[outer - 1] == run)) {
    run *= layout.shape[--outer];
  }
  const int64_t width = ElementBytes(layout.dtype);
  std::array<int64_t, kMaxRank> index = {};
  int64_t offset = 0;
  while (true) {
    visit(offset * width, run * width);
    size_t axis = outer;
    for (; axis > 0 && ++index[axis - 1] == layout.shape[axis - 1]; --axis) {
      offset -= (layout.shape[axis - 1] - 1) * layout.strides[axis - 1];
      index[axis - 1] = 0;
    }
    if (axis == 0) return;
    offset += layout.strides[axis - 1];
  }
}

}  // namespace memplan
