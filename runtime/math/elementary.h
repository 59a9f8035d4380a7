// exp, tanh and erf. The C library's are calls, which keep a loop scalar; these
// f32 forms are straight-line code, good to a few units in the last place. The
// polynomials' coefficients are those of Moshier's Cephes library, and for
// erf's tail of Abramowitz and Stegun's formula 7.1.26.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/math/element.h"

namespace memplan::math {

// a * b + c. `Fused` is for code that is compiled for a processor with the
// instruction.
template <bool Fused, typename T>
MEMPLAN_HOST_DEVICE inline T MulAdd(T a, T b, T c) {
  if constexpr (Fused) {
    return std::fma(a, b, c);
  } else {
    return a * b + c;
  }
}

// Coefficients run from the constant term up.
template <bool Fused, typename T, typename... Rest>
MEMPLAN_HOST_DEVICE inline T Polynomial(T x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return MulAdd<Fused>(x, Polynomial<Fused>(x, rest...), first);
  }
}

// Adding it rounds a float to a whole number, which the sum's low bits hold.
inline constexpr float kRounder = 0x1.8p23F;

// exp(x) / 2^n, for the whole n that brings it nearest to 1.
template <bool Fused>
MEMPLAN_HOST_DEVICE inline float ExpOfRest(float x, float n) {
  const float r =
      MulAdd<Fused>(n, 2.12194440e-4F, MulAdd<Fused>(n, -0.693359375F, x));
  const float tail =
      Polynomial<Fused>(r, 5.0000001201e-1F, 1.6666665459e-1F, 4.1665795894e-2F,
                        8.3334519073e-3F, 1.3981999507e-3F, 1.9875691500e-4F);
  if constexpr (Fused) return Polynomial<Fused>(r, 1.0F, 1.0F, tail);
  return tail * (r * r) + r + 1.0F;
}

template <bool Fused = false>
MEMPLAN_HOST_DEVICE inline float Exp(float x) {
#ifdef __CUDA_ARCH__
  // It is built on an instruction, and is as exact.
  return expf(x);
#else
  // Masked scores are common, and arithmetic that underflows is slow.
  const bool vanishes = x < -104.0F;
  x = vanishes ? 0.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const float sum = MulAdd<Fused>(x, 1.44269504F, kRounder);
  // 2^n is applied in halves because it may itself be out of range.
  const uint32_t biased =
      BitCast<uint32_t>(sum) - BitCast<uint32_t>(kRounder) + 2 * 127;
  const uint32_t half = biased / 2;
  const float result = ExpOfRest<Fused>(x, sum - kRounder) *
                       BitCast<float>(half << 23) *
                       BitCast<float>((biased - half) << 23);
  return vanishes ? 0.0F : result;
#endif
}

template <bool Fused = false>
MEMPLAN_HOST_DEVICE inline float Tanh(float x) {
  const float size = std::fabs(x);
  const float square = x * x;
  const float small =
      size + size * square *
                 Polynomial<Fused>(square, -3.33332819422e-1F,
                                   1.33314422036e-1F, -5.37397155531e-2F,
                                   2.06390887954e-2F, -5.70498872745e-3F);
  const float large = 1.0F - 2.0F / (Exp<Fused>(2.0F * size) + 1.0F);
  return std::copysign(size < 0.625F ? small : large, x);
}

template <bool Fused = false>
MEMPLAN_HOST_DEVICE inline float Erf(float x) {
  const float size = std::fabs(x);
  const float square = x * x;
  const float small =
      size * Polynomial<Fused>(square, 1.128379165726710F,
                               -3.761262582423300e-1F, 1.128358514861418e-1F,
                               -2.685381193529856e-2F, 5.188327685732524e-3F,
                               -8.010193625184903e-4F, 7.853861353153693e-5F);
  const float t = 1.0F / (1.0F + 0.3275911F * size);
  const float large =
      1.0F - t * Exp<Fused>(-square) *
                 Polynomial<Fused>(t, 0.254829592F, -0.284496736F, 1.421413741F,
                                   -1.453152027F, 1.061405429F);
  return std::copysign(size < 1.0F ? small : large, x);
}

MEMPLAN_HOST_DEVICE inline double Exp(double x) { return std::exp(x); }
MEMPLAN_HOST_DEVICE inline double Tanh(double x) { return std::tanh(x); }
MEMPLAN_HOST_DEVICE inline double Erf(double x) { return std::erf(x); }

// What the functions of kElementwise are built from. A backend may bring its
// own forms.
template <typename T>
struct Elementary {
  MEMPLAN_HOST_DEVICE static T Exp(T x) { return math::Exp(x); }
  MEMPLAN_HOST_DEVICE static T OnePlusExp(T x) { return 1 + Exp(x); }
  MEMPLAN_HOST_DEVICE static T Expm1(T x) { return std::expm1(x); }
  MEMPLAN_HOST_DEVICE static T Log(T x) { return std::log(x); }
  MEMPLAN_HOST_DEVICE static T Log1p(T x) { return std::log1p(x); }
  MEMPLAN_HOST_DEVICE static T Log2(T x) { return std::log2(x); }
  MEMPLAN_HOST_DEVICE static T Sin(T x) { return std::sin(x); }
  MEMPLAN_HOST_DEVICE static T Cos(T x) { return std::cos(x); }
  MEMPLAN_HOST_DEVICE static T Tan(T x) { return std::tan(x); }
  MEMPLAN_HOST_DEVICE static T Pow(T x, T y) { return std::pow(x, y); }
  MEMPLAN_HOST_DEVICE static T Tanh(T x) { return math::Tanh(x); }
  MEMPLAN_HOST_DEVICE static T Erf(T x) { return math::Erf(x); }
  MEMPLAN_HOST_DEVICE static T NormalCdf(T x) {
    return (1 + Erf(x * T(0.70710678118654752))) / 2;
  }
  MEMPLAN_HOST_DEVICE static T Sixth(T x) { return x / 6; }
};

}  // namespace memplan::math
