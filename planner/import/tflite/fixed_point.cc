#include "planner/import/tflite/fixed_point.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace memplan::tflite {
namespace {

// The nearest that a Q0 comes to 1.
constexpr int32_t kFixedOne = INT32_MAX;

int32_t AsFixed(double real, int integer_bits) {
  return static_cast<int32_t>(std::round(std::ldexp(real, 31 - integer_bits)));
}

// A Qm times a Qn is a Q(m + n).
int32_t Times(int32_t a, int32_t b) { return DoublingHighProduct(a, b); }
Pointwise Times(const Pointwise& a, const Pointwise& b) {
  return FixedProduct(a, b);
}

Pointwise SaturatedShift(const Pointwise& x, const Pointwise& bits) {
  return {Function::kClamp, {x << bits, INT32_MIN, INT32_MAX}};
}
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

// 2 / (1 + x) as a Q2, by three of Newton's steps from half of 1 + x. `keep`
// stores a formula, which may be only so long.
template <typename Number, typename Keep>
Number NewtonReciprocal(const Number& half, Keep keep) {
  Number y = keep(AsFixed(48.0 / 17, 2) + Times(half, AsFixed(-32.0 / 17, 2)));
  for (int step = 0; step < 3; ++step) {
    y = keep(y + SaturatedShift(Times(y, AsFixed(1, 2) - Times(half, y)), 2));
  }
  return y;
}

int32_t TwoOverOnePlus(int32_t x) {
  return NewtonReciprocal(x / 2 + AsFixed(0.5, 0), std::identity());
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

ScaleTensors FixedInverseRoot(IntegerFormulas& build, const Tensor& x) {
  const auto keep = [&](const Pointwise& value) {
    return build.Stored(value, DType::kI32, x.shape);
  };
  // So many factors of 4 bring x between 2^27 and 2^29.
  const Pointwise fours = keep((28 - Pointwise(build.Log2(x, x.shape))) >> 1);
  const Pointwise half = keep(ShiftRounding((x << (2 * fours + 2)) >> 3, 1));
  Pointwise y = AsFixed(1, 3);
  for (int step = 0; step < 5; ++step) {
    const Pointwise cube = SaturatedShift(Times(Times(y, y), y), 6);
    y = keep(SaturatedShift(Times(AsFixed(1.5, 3), y) - Times(half, cube), 3));
  }
  const Pointwise shift = fours - 11;
  y = Times(y, AsFixed(std::sqrt(0.5), 0)) << Greatest(shift, 0);
  return {keep(Choose(Pointwise(x) < 2, kFixedOne, y)), keep(Least(shift, 0))};
}

// x is r times a power of 2 to the half, and a quotient of two polynomials
// gives the logarithm of r over the fourth root of 1/2.
Tensor FixedLog(IntegerFormulas& build, const Tensor& x) {
  const auto keep = [&](const Pointwise& value) {
    return build.Stored(value, DType::kI32, x.shape);
  };
  const auto fixed = [](double real) { return AsFixed(real, 0); };
  const double root = std::sqrt(std::sqrt(2.0));
  const int32_t root_of_half = fixed(std::sqrt(0.5));
  const Pointwise whole = build.Log2(x, x.shape);
  const Pointwise lesser = build.Log2(keep(Times(x, root_of_half)), x.shape);
  const Pointwise r =
      keep(Least(SaturatedShift(Times(x << (30 - whole), root_of_half), 1),
                 SaturatedShift(x, 30 - lesser)));
  // A Q6.
  const Pointwise power = keep(Greatest(4 * whole - 75, 4 * lesser - 73) << 23);
  const Pointwise p = keep((r + fixed(1 / root) + 1) >> 1);
  const Pointwise q = keep(2 * (r - fixed(1 / root)));
  const Pointwise square = Times(q, q);
  const Pointwise above =
      keep(Times(q, r) + Times(Times(q, square), fixed(11 * root / 240)));
  const Pointwise below =
      Times(p, fixed(2 / root - root) + q + Times(fixed(root / 20), square)) +
      Times(fixed(root / 4), q);
  const Pointwise half = keep((below >> 1) + fixed(0.5));
  const Pointwise inverse =
      keep(SaturatedShift(NewtonReciprocal(half, keep), 1));
  return keep(SaturatedShift(Times(power, fixed(std::log(2.0))) +
                                 Times(keep(FixedShift(above, 6)), inverse),
                             1));
}

}  // namespace memplan::tflite
