// The inner loops of f32 products, in the widest vectors that the processor
// has. The left operand is read where it lies. The right one is first copied
// into panels of a few vectors' width, each of which is contiguous:
//
//   panel 0: row 0 | row 1 | ...   panel 1: row 0 | row 1 | ...
#pragma once

#include <cstddef>
#include <cstdint>

#include "schema/limits.h"

namespace memplan::cpu {

inline constexpr int64_t kWidestPanel = 64;
inline constexpr int64_t kMaxPanelDepth = 256;

// Room for a right operand, whichever kernels pack it.
inline int64_t PanelElements(int64_t depth, int64_t width) {
  return depth * RoundUp(width, kWidestPanel);
}

// Aligned to 64 bytes.
struct Panels {
  float* data = nullptr;
  int64_t depth = 0;
  int64_t width = 0;
};

// Runs of memory to fetch into the cache during a product, for the next one.
struct Upcoming {
  const std::byte* data = nullptr;
  int64_t runs = 0;
  int64_t run_bytes = 0;
  int64_t pitch_bytes = 0;
};

// c = a @ b, or c += a @ b. Strides are in elements.
struct PanelProduct {
  const float* a;
  int64_t rows;
  int64_t row_stride;
  int64_t depth_stride;
  Panels b;
  float* c;
  int64_t c_pitch;
  bool accumulate;
  Upcoming upcoming;
};

inline constexpr int kColumnGroup = 8;

struct GemmKernels {
  int lanes;
  void (*pack_row)(const float* values, int64_t row, const Panels& panels);
  // The kColumnGroup columns from `first`, a multiple of that. Those beyond the
  // width must be readable too, and affect no result.
  void (*pack_columns)(const float* const* columns, int64_t first,
                       const Panels& panels);
  void (*multiply)(const PanelProduct& product);
  // Sums of products of `x` with each of kColumnGroup arrays, added to `sums`.
  void (*dots)(const float* x, const float* const* columns, int64_t count,
               float* sums);
};

const GemmKernels& Gemm();

}  // namespace memplan::cpu
