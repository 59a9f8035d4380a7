// The elementary functions of floats as straight-line code, which vectorises
// where the C library's calls would not.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "runtime/math/elementary.h"

namespace memplan::cpu {

// Stands in for math::Elementary<float>.
template <bool Fused>
class Quick {
 public:
  static float Exp(float x) { return math::Exp<Fused>(x); }
  static float Tanh(float x) { return math::Tanh<Fused>(x); }
  static float Erf(float x) { return math::Erf<Fused>(x); }
  static float Sixth(float x) { return x * (1.0F / 6); }

  // For terms of a sum that is at least 1. Beyond 86.5 either way, it is 0 or
  // infinite.
  static float ExpOfTerm(float x) {
    // Masked scores are common, and arithmetic that underflows is slow. -88 and
    // 88.8 give powers of two that are themselves 0 and infinite.
    const float bound = std::copysign(88.4F, x) + 0.4F;
    return ExpOfModest(std::fabs(x) > 86.5F ? bound : x);
  }

  static float OnePlusExp(float x) { return 1 + ExpOfTerm(x); }

  static float Expm1(float x) {
    const float small =
        x * Polynomial(x, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120,
                       1.0F / 720, 1.0F / 5040, 1.0F / 40320, 1.0F / 362880);
    const float large = Exp(x) - 1;
    return std::fabs(x) < 0.6F ? small : large;
  }

  // The polynomial is a minimax fit of the logarithm of twice the tail.
  static float NormalCdf(float x) {
    const float size = std::fabs(x);
    const bool vanishes = size > 5.6F;
    const float s = vanishes ? 0.0F : size;
    const float power = ExpOfModest(
        s * Polynomial(s, -0.797889829F, -0.318248838F, -0.0365660489F,
                       0.00518370932F, -0.00033277084F, -2.49499371e-05F,
                       4.46782497e-06F));
    const float tail = vanishes ? 0.0F : 0.5F * power;
    return x < 0 ? tail : 1 - tail;
  }

  static float Log(float x) {
    const Parts parts = Split(x);
    const float low =
        MulAdd(parts.exponent, -2.12194440e-4F, LogNearOne(parts.fraction));
    return WithEdges(x, MulAdd(parts.exponent, 0.693359375F, low));
  }

  static float Log2(float x) {
    const Parts parts = Split(x);
    return WithEdges(
        x, MulAdd(LogNearOne(parts.fraction), 1.44269504F, parts.exponent));
  }

  static float Log1p(float x) {
    const float sum = 1 + x;
    // What rounding took from the sum, times the logarithm's slope.
    const float lost = (x - (sum - 1)) / sum;
    const float result = Log(sum) + (std::fabs(lost) < 1 ? lost : 0.0F);
    return sum == 1 ? x : result;
  }

  // These three need an angle of at most this size.
  static constexpr float kLargestAngle = 1e6F;
  static float Sin(float x) { return Turn(x).Sine(0); }
  static float Cos(float x) { return Turn(x).Sine(1); }
  static float Tan(float x) {
    const Turn turn(x);
    return turn.Sine(0) / turn.Sine(1);
  }

  // Needs a positive x, and both finite. It works in double, since y magnifies
  // the logarithm's error.
  static float Pow(float x, float y) {
    constexpr double kLn2 = 0.69314718055994531;
    const Parts parts = Split(x);
    const double fraction = parts.fraction;
    const double s = (fraction - 1) / (fraction + 1);
    const double series = Polynomial(s * s, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7,
                                     1.0 / 9, 1.0 / 11, 1.0 / 13);
    double power = y * MulAdd<double>(s * (2 / kLn2), series, parts.exponent);
    power = power < -200 ? -200 : power;
    power = power > 200 ? 200 : power;
    constexpr double kBiasedRounder = 0x1.8p52 + 1023;
    const double sum = power + kBiasedRounder;
    const double rest = Polynomial(
        (power - (sum - kBiasedRounder)) * kLn2, 1.0, 1.0, 1.0 / 2, 1.0 / 6,
        1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320, 1.0 / 362880);
    return static_cast<float>(
        rest * math::BitCast<double>(math::BitCast<uint64_t>(sum) << 52));
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  template <typename T>
  static T MulAdd(T a, T b, T c) {
    return math::MulAdd<Fused>(a, b, c);
  }

  template <typename... T>
  static auto Polynomial(T... arguments) {
    return math::Polynomial<Fused>(arguments...);
  }

  // For an x whose nearest power of two fits a float's exponent field.
  static float ExpOfModest(float x) {
    constexpr float kBiasedRounder = math::kRounder + 127;
    const float sum = MulAdd(x, 1.44269504F, kBiasedRounder);
    return math::ExpOfRest<Fused>(x, sum - kBiasedRounder) *
           math::BitCast<float>(math::BitCast<uint32_t>(sum) << 23);
  }

  // A positive number as fraction * 2^exponent, with the fraction within a
  // factor of sqrt(2) of 1.
  struct Parts {
    float fraction;
    float exponent;
  };

  static Parts Split(float x) {
    constexpr uint32_t kRootOfHalf = 0x3f3504f3;
    const bool subnormal = x < 0x1p-126F;
    const uint32_t bits =
        math::BitCast<uint32_t>(x * (subnormal ? 0x1p23F : 1.0F)) - kRootOfHalf;
    const auto exponent = static_cast<float>(static_cast<int32_t>(bits) >> 23);
    return {math::BitCast<float>((bits & 0x7fffff) + kRootOfHalf),
            exponent - (subnormal ? 23.0F : 0.0F)};
  }

  // 2 atanh(s), arranged so that the leading term is exact.
  static float LogNearOne(float x) {
    const float f = x - 1;
    const float s = f / (x + 1);
    const float z = s * s;
    const float series = Polynomial(z, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
    return MulAdd(s, MulAdd(z, series, -f), f);
  }

  static float WithEdges(float x, float logarithm) {
    float result = x < kInfinity ? logarithm : x;
    result = x == 0 ? -kInfinity : result;
    return x < 0 ? std::numeric_limits<float>::quiet_NaN() : result;
  }

  // An angle as whole quarter turns and a small rest.
  class Turn {
   public:
    explicit Turn(float x) {
      const float sum = MulAdd(x, 0.636619772F, math::kRounder);
      quarters_ = math::BitCast<uint32_t>(sum);
      // pi / 2 in two parts, the first so short that its product is exact.
      const double n = sum - math::kRounder;
      const auto r =
          static_cast<float>(MulAdd(n, -6.077100506506192e-11,
                                    MulAdd<double>(n, -1.5707963267341256, x)));
      const float z = r * r;
      sine_ = r * Polynomial(z, 1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040,
                             1.0F / 362880);
      cosine_ = Polynomial(z, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720,
                           1.0F / 40320, -1.0F / 3628800);
    }

    // After `more` further quarter turns.
    float Sine(uint32_t more) const {
      const uint32_t quarters = quarters_ + more;
      const float size = (quarters & 1) != 0 ? cosine_ : sine_;
      return math::BitCast<float>(math::BitCast<uint32_t>(size) ^ (quarters & 2)
                                                                      << 30);
    }

   private:
    uint32_t quarters_;
    float sine_;
    float cosine_;
  };
};

}  // namespace memplan::cpu
