// The inner loops of f32 and bf16 products, for the widest vectors that the
// processor has. The left operand is read where it lies, an element at a time.
// The right one is a panel, read a vector of outputs at a time.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "schema/dtype.h"

namespace memplan::cpu {

// Where the rows of an operand begin, in bytes: at `offsets`, or else evenly.
struct RowSet {
  std::byte* data = nullptr;
  int64_t pitch = 0;
  const int64_t* offsets = nullptr;

  std::byte* operator[](int64_t row) const {
    return data + (offsets != nullptr ? offsets[row] : row * pitch);
  }
  // An absent one stays so.
  RowSet Moved(int64_t bytes) const {
    return {data != nullptr ? data + bytes : nullptr, pitch, offsets};
  }
  RowSet From(int64_t row) const {
    return offsets != nullptr ? RowSet{data, 0, offsets + row}
                              : Moved(row * pitch);
  }
};

// A channels-last image or filter, with strides in bytes.
struct ImageRows {
  std::byte* data = nullptr;
  int64_t down = 0;
  int64_t across = 0;
  // Of its first position, which need not exist.
  int64_t origin = 0;

  std::byte* At(int64_t line, int64_t column, int64_t offset = 0) const {
    return data + (origin + line * down + column * across + offset);
  }
};

// `count` terms of each sum, from `offset` bytes into a row of the left operand
// and from row `first` of the panel on. A convolution has one for each tap, or
// for several neighbours.
struct Stretch {
  int64_t offset;
  int32_t first;
  int32_t count;
};

enum class Pairing : uint8_t {
  kOuter,
  // The same, but each word of either operand is two bf16 values.
  kOuterPairs,
  // The left operand has a value for each column, as in a depthwise
  // convolution.
  kColumnwise,
};

// A NaN stays.
struct Bounds {
  float low;
  float high;
};
inline constexpr Bounds kUnbounded{-INFINITY, INFINITY};

// Memory that the next product will read, to fetch during this one.
struct Upcoming {
  uintptr_t address = 0;
  int64_t bytes = 0;
};

// In words.
inline constexpr int64_t kMaxPanelDepth = 512;

struct Panel {
  std::byte* data = nullptr;
  // In words, from one row to the next.
  int64_t pitch = 0;
  int64_t width = 0;
};

// c = clamp(a @ b + terms). Either term may be absent, or be c.
struct PanelProduct {
  Pairing pairing = Pairing::kOuter;
  int64_t rows = 0;
  RowSet a;
  // Along a stretch: the bytes from one term to the next, and the panel's rows.
  int64_t a_step = 0;
  int64_t b_step = 1;
  std::span<const Stretch> stretches;
  Panel b;
  RowSet c;
  RowSet terms[2];
  std::optional<Bounds> bounds;
  Upcoming upcoming;
};

// c[i][j] = a[i] . b[j], or += if `accumulate`. a is f32, unless `pairs`, when
// both are bf16 and the depth is even.
struct DotProducts {
  RowSet a;
  RowSet b;
  RowSet c;
  DType b_dtype;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool pairs;
  bool accumulate;
};

// What GemmKernels::panel_multiple divides, on any processor.
inline constexpr int64_t kMaxPanelMultiple = 4;

struct GemmKernels {
  // A panel's rows must be readable up to a multiple of this.
  int64_t panel_multiple;
  // Whether the processor multiplies pairs of bf16 values.
  bool has_pairs;
  void (*multiply)(const PanelProduct& product);
  void (*dots)(const DotProducts& products);
  // Makes `words` rows of words from twice as many rows of 16-bit values.
  void (*pair_rows)(RowSet from, int64_t words, int64_t width, RowSet to);
};

const GemmKernels& Gemm();

}  // namespace memplan::cpu
