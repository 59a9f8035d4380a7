#include "planner/import/tflite/fixed_point.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace memplan::tflite {
namespace {

// The nearest that a Q0 comes to 1.
constexpr int32_t kFixedOne = INT32_MAX;

int32_t AsFixed(double real, int integer_bits) {
  return static_cast<int32_t>(std::round(std::ldexp(real, 31 - integer_bits)));
}

// A Qm times a Qn is a Q(m + n).
int32_t Times(int32_t a, int32_t b) { return DoublingHighProduct(a, b); }

int32_t SaturatedShift(int32_t x, int bits) {
  return Bounds().Clamp(int64_t{x} << bits);
}

// For a Q0 from -1/4 to 0: four terms of the series around -1/8.
int32_t ExpNearZero(int32_t x) {
  const int32_t d = x + AsFixed(0.125, 0);
  const int32_t d2 = Times(d, d);
  const int32_t d3 = Times(d2, d);
  const int32_t d4 = Times(d2, d2);
  const int32_t higher = RoundedShift(
      Times(RoundedShift(d4, 2) + d3, AsFixed(1.0 / 3, 0)) + d2, 1);
  const int32_t centre = AsFixed(std::exp(-0.125), 0);
  return Bounds().Clamp(int64_t{centre} + Times(centre, d + higher));
}

// 2 / (1 + x) as a Q2, by three of Newton's steps.
int32_t TwoOverOnePlus(int32_t x) {
  const auto half = static_cast<int32_t>((int64_t{x} + kFixedOne + 1) / 2);
  int32_t y = AsFixed(48.0 / 17, 2) + Times(half, AsFixed(-32.0 / 17, 2));
  for (int step = 0; step < 3; ++step) {
    y += SaturatedShift(Times(y, AsFixed(1, 2) - Times(half, y)), 2);
  }
  return y;
}

}  // namespace

FixedInput::FixedInput(double scale, int integer_bits) {
  Require(scale > 0);
  const double real =
      std::min<double>(std::ldexp(scale, 31 - integer_bits), INT32_MAX);
  multiplier_ =
      Bounds().Clamp(std::llround(std::frexp(real, &shift_) * 0x1p31));
  Require(shift_ >= 0);
  radius_ =
      (((int64_t{1} << integer_bits) - 1) << (31 - integer_bits)) >> shift_;
}

// x is a small part less whole quarters, each bit of which gives a factor.
int32_t FixedExp(int32_t x, int integer_bits) {
  if (x == 0) return kFixedOne;
  const int32_t quarter = AsFixed(0.25, integer_bits);
  const int32_t part = (x & (quarter - 1)) - quarter;
  const int64_t quarters = (int64_t{part} - x) / quarter;
  int32_t y = ExpNearZero(SaturatedShift(part, integer_bits));
  for (int bit = 0; bit < integer_bits + 2; ++bit) {
    if ((quarters >> bit) % 2 == 0) continue;
    y = Times(y, AsFixed(std::exp(-std::ldexp(0.25, bit)), 0));
  }
  return y;
}

int32_t FixedOneOverOnePlus(int32_t x) {
  return SaturatedShift(TwoOverOnePlus(x), 1);
}

int32_t FixedLogistic(int32_t x) {
  if (x == 0) return AsFixed(0.5, 0);
  const int32_t y = FixedOneOverOnePlus(FixedExp(x > 0 ? -x : x, 4));
  return x > 0 ? y : kFixedOne - y;
}

int32_t FixedTanh(int32_t x) {
  if (x == 0) return 0;
  // The same bits as a Q5 are twice the number.
  const int32_t decayed = FixedExp(x > 0 ? -x : x, 5);
  const int32_t y = SaturatedShift(TwoOverOnePlus(decayed) - AsFixed(1, 2), 2);
  return x > 0 ? y : -y;
}

fb::Scaling FixedInverseRoot(int32_t x) {
  if (x <= 1) return {kFixedOne, 0, 0};
  // Powers of 4 bring x between 2^27 and 2^29.
  int shift = -11;
  for (; x >= 1 << 29; x /= 4) --shift;
  for (; x < 1 << 27; x *= 4) ++shift;
  const int32_t half = RoundedShift(x / 2, 1);
  int32_t y = AsFixed(1, 3);
  for (int step = 0; step < 5; ++step) {
    const int32_t cube = SaturatedShift(Times(Times(y, y), y), 6);
    y = SaturatedShift(Times(AsFixed(1.5, 3), y) - Times(half, cube), 3);
  }
  y = Times(y, AsFixed(std::sqrt(0.5), 0));
  return {y << std::max(shift, 0), std::min(shift, 0), 0};
}

}  // namespace memplan::tflite
