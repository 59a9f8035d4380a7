// Functions in 32-bit fixed point, with the bits that TFLite's kernels give.
// They fill tables when planning. Qn has n bits before the point.
#pragma once

#include <cstdint>

#include "planner/build/quantized.h"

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

// 1 / sqrt(x), for an integer that is not negative.
fb::Scaling FixedInverseRoot(int32_t x);

}  // namespace memplan::tflite
