// Vectorised passes over quantised values. They give the bits of
// schema/rescale.h.
#pragma once

#include <cstdint>

#include "runtime/cpu/gemm.h"
#include "runtime/cpu/row.h"
#include "runtime/cpu/simd/passes.h"
#include "runtime/math/function.h"
#include "runtime/math/quantized.h"

namespace memplan::cpu {

// Arrays of int32_t here have room for so many more than they hold.
inline constexpr int64_t kSpareWords = 16;

// What becomes of an input x, in order and wrapping at 32 bits. The default
// only widens it.
struct Term {
  int32_t zero_point = 0;
  // (x - zero_point) << left.
  int32_t left = 0;
  // If so it is scaled, with a negative shift. kFloat takes any shift, and
  // makes it and `other` the bits of floats.
  bool scaled = false;
  Rounding rounding = Rounding::kTwice;
  int32_t multiplier = 0;
  int32_t shift = 0;
  // If present, the result is `other` plus, minus or times that, shifted left.
  const int32_t* other = nullptr;
  Function function = Function::kAdd;
  int32_t result_left = 0;
};

// How sums become a result, as in kIntegerConv.
struct Requantization {
  Rounding rounding = Rounding::kTwice;
  // Null to keep the sums. There is one of each for each column, or, if
  // `uniform`, one for all.
  const int32_t* multipliers = nullptr;
  const int32_t* shifts = nullptr;
  bool uniform = false;
  // Whether the sums are the bits of floats, which only kFloat takes.
  bool of_floats = false;
  int32_t zero_point = 0;
  math::Bounds bounds;
  // With kFloat, an i32 cannot be scaled.
  DType dtype = DType::kI32;
};

// Sums of 64 bits, in parts. All can be read in whole vectors.
struct WideSums {
  int64_t At(int64_t row, int64_t column) const {
    const int64_t at = row * pitch + column;
    return math::Add(starts[column], low[at] + int64_t{256} * high[at]);
  }

  const int64_t* starts;
  const int32_t* low;
  const int32_t* high;
  int64_t pitch;
};

// A kRescale's sum of two bytes in fixed point, with a half added:
//
//   (a * factors[0] + b * factors[1] + constant) >> fraction_bits
//
// It is exact, but for its bounds and zero point, unless `certain_bits` of the
// fraction are all 0, since it is then within its error of a rounding's edge.
struct SumEstimate {
  bool of_signed;
  int32_t factors[2];
  int32_t constant;
  int32_t fraction_bits;
  int32_t certain_bits;
};

inline constexpr int64_t kDoubtedBytes = 64;

// Whether any so many values of 8 or 16 bits have a sum of 32.
inline bool SumFitsWord(DType dtype, double count) {
  return IsNarrowInteger(dtype) &&
         count < (dtype == DType::kI16 ? 1 << 16 : 1 << 23);
}

struct IntegerPasses {
  // x is i8, u8, i16 or i32, with a stride of 0 or 1. The rows of y and of
  // `other` have no gaps, and the two do not overlap.
  void (*term)(const Sheet& x, Size size, const Term& term, int32_t* y);
  void (*requantize)(const Source<int32_t>& sums, Size size,
                     const Requantization& how, const RowSet& y);
  // By kOnce, to i16.
  void (*requantize_wide)(const WideSums& sums, Size size,
                          const Requantization& how, const RowSet& y);
  // y -= x * factors[column], wrapping, in whole vectors.
  void (*subtract_products)(Source<int32_t> x, const int32_t* factors,
                            Size size, Sink<int32_t> y);
  // Stops at most kDoubtedBytes before the first in doubt, or the end,
  // and returns how many it has done. y may be a or b.
  int64_t (*add_bytes)(const uint8_t* a, const uint8_t* b, int64_t count,
                       const SumEstimate& estimate, const Requantization& how,
                       uint8_t* y);
  // As PassesOfFloats::max_stack, or else the sum, which must fit 32 bits, over
  // `divisor`. Halves round away from zero. y has the stack's type or i32.
  void (*fold_stack)(const Stack& stack, bool maximum, int64_t divisor,
                     DType dtype, std::byte* y);
  // y[i] = table[x[i]]. y may be x.
  void (*look_up)(const uint8_t* x, int64_t count, const uint8_t* table,
                  uint8_t* y);
};

// For this processor.
const IntegerPasses& Integers();

// The same as `term`, for any stride. There are at most kLongestTerm elements.
inline constexpr int64_t kLongestTerm = 2048;
void LoadTerm(const IntegerPasses& passes, const Sheet& x, Size size,
              const Term& term, int32_t* y);

}  // namespace memplan::cpu
