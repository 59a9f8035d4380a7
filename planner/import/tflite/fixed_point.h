// Functions in 32-bit fixed point, with the bits that TFLite's kernels give.
// Most fill tables when planning. Qn has n bits before the point.
#pragma once

#include <cstdint>

#include "planner/build/quantized.h"
#include "planner/import/tflite/integer_formulas.h"

namespace memplan::tflite {

// x times a scale, as TFLite's kernels round it.
inline int32_t TimesScale(int32_t x, const fb::Scaling& scale) {
  return ScaleTwice(x, scale.multiplier(), scale.shift());
}
inline fb::Scaling FixedScale(double scale, int32_t zero_point = 0) {
  return ToScaling(scale, Rounding::kTwice, zero_point);
}

// Turns the differences of stored values into a Qn.
class FixedInput {
 public:
  FixedInput(double scale, int integer_bits);

  // The largest magnitude that is sure to fit.
  int64_t radius() const { return radius_; }
  int32_t operator()(int32_t x) const {
    return ScaleTwice(x, multiplier_, shift_);
  }

 private:
  int32_t multiplier_;
  int shift_ = 0;
  int64_t radius_;
};

// Each gives a Q0. The first takes a Qn that is not positive, with n up to 5,
// the second a Q0 that is not negative, and the others a Q4.
int32_t FixedExp(int32_t x, int integer_bits);
int32_t FixedOneOverOnePlus(int32_t x);
int32_t FixedLogistic(int32_t x);
int32_t FixedTanh(int32_t x);

// These make steps, and take positive integers of 32 bits.

// 1 / sqrt(x) as a scale, which 0 also has.
struct ScaleTensors {
  Tensor multipliers;
  Tensor shifts;
};
ScaleTensors FixedInverseRoot(IntegerFormulas& build, const Tensor& x);
// The Q5 logarithm of a Q12 that is at least 1.
Tensor FixedLog(IntegerFormulas& build, const Tensor& x);

// As DoublingHighProduct and RoundedShift.
inline Pointwise FixedProduct(const Pointwise& a, const Pointwise& b) {
  return Pointwise(Function::kMulAdd, {1 << 30, a, b}) >> 31;
}
inline Pointwise FixedShift(const Pointwise& x, const Pointwise& bits) {
  const Pointwise size = Pointwise(Function::kAbs, {x}) + ((1 << bits) >> 1);
  return Pointwise(Function::kSign, {x}) * (size >> bits);
}

}  // namespace memplan::tflite
