// The host's fixed-point functions of 16- and 32-bit integers, composed of
// chains in 64 bits and of gathers from small tables.
#pragma once

#include <cstdint>
#include <utility>

#include "planner/build/pointwise.h"

namespace memplan::tflite {

// The sign stays.
inline Pointwise operator>>(Pointwise x, Pointwise bits) {
  return {Function::kShiftRight, {std::move(x), std::move(bits)}};
}
inline Pointwise operator<<(Pointwise x, Pointwise bits) {
  return {Function::kShiftLeft, {std::move(x), std::move(bits)}};
}
inline Pointwise LowBits(Pointwise x, int count) {
  return {Function::kBitwiseAnd, {std::move(x), (int64_t{1} << count) - 1}};
}
// x / 2^bits, with halves rounded up.
inline Pointwise ShiftRounding(const Pointwise& x, int64_t bits) {
  return bits == 0 ? x : (x + (int64_t{1} << (bits - 1))) >> bits;
}
inline Pointwise Least(Pointwise a, Pointwise b) {
  return {Function::kMinimum, {std::move(a), std::move(b)}};
}
inline Pointwise Greatest(Pointwise a, Pointwise b) {
  return {Function::kMaximum, {std::move(a), std::move(b)}};
}
inline Pointwise Saturated16(Pointwise x) {
  return {Function::kClamp, {std::move(x), INT16_MIN, INT16_MAX}};
}

// The nearest whole number to log2(scale), and whether the host counts the
// scale as that power of two.
struct NearestPower {
  explicit NearestPower(float scale);

  int exponent = 0;
  bool exact = false;
};

// Turns a stored value into the table's units, of which 3 * 4096 make 1.
struct CurveInput {
  int64_t multiplier = 3;
  int64_t shift = 0;
};

// Borrows both of its arguments.
class IntegerFormulas {
 public:
  IntegerFormulas(Builder& build, Graph& graph)
      : build_(build), graph_(graph) {}

  // A temporary, in whose type the value wraps.
  Tensor Stored(const Pointwise& value, DType dtype, const Dims& shape);
  // A temporary that holds table[index].
  Tensor Entries(const Tensor& table, const Tensor& index);
  // Rounded down, for an x below 2^32. It is 0 for 0.
  Tensor Log2(const Pointwise& x, const Dims& shape);

  // These take and give i16, and the result has 15 bits of fraction.

  // kSigmoid or kTanh.
  void Curve(Function function, const Tensor& x, CurveInput input,
             const Tensor& y);
  // Along the last axis, of x times `scale`.
  void Softmax(const Tensor& x, double scale, const Tensor& y);

 private:
  void Interpolate(const Tensor& table, const Tensor& x, const Tensor& y);

  Builder& build_;
  Graph& graph_;
};

// The DFT of real integers as Kiss FFT rounds it, which also divides by the
// length. `signal` is [B, N] and `spectrum` [B, N / 2 + 1, 2], both i16 or i32,
// and N is a power of two from 4 on.
void IntegerFourier(Builder& build, Graph& graph, const Tensor& signal,
                    const Tensor& spectrum, bool inverse);

}  // namespace memplan::tflite
