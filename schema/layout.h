// The geometry of strided views.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "schema/dtype.h"
#include "schema/limits.h"

namespace memplan {

// Where a tensor's elements lie in its buffer. Borrows shape and strides.
// Offset and strides count elements; a stride may be zero or negative.
struct Layout {
  DType dtype = DType::kF32;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
  int64_t offset = 0;

  size_t rank() const { return shape.size(); }
};

// Bytes [begin, end).
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
};

// Nothing if an extent is negative or the count passes kMaxBytes.
std::optional<int64_t> CheckedElementCount(std::span<const int64_t> shape);

// The smallest range that holds every element; {0, 0} for an empty tensor,
// wherever it starts. Nothing if it passes kMaxBytes in either direction.
std::optional<ByteRange> CheckedExtent(const Layout& layout);

// The functions below require a layout that has passed both checks.

int64_t ElementCount(std::span<const int64_t> shape);
ByteRange Extent(const Layout& layout);

// In C order. Strides of axes of extent 1 never matter, here or below.
bool IsContiguous(const Layout& layout);

// Contiguous in some order of the axes: no holes and no element twice.
bool IsDense(const Layout& layout);

// Whether each element of `a` starts at the same byte as that of `b`, and is
// as wide.
bool SameElements(const Layout& a, const Layout& b);

// Whether two views of one buffer have a byte in common. It also says true of
// views that interleave too intricately to decide.
bool MayOverlap(const Layout& a, const Layout& b);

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
