// exp, tanh and erf. The C library's are calls, which keep a loop scalar; these
// f32 forms are straight-line code, good to a few units in the last place. The
// polynomials' coefficients are those of Moshier's Cephes library, and for
// erf's tail of Abramowitz and Stegun's formula 7.1.26.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/math/element.h"

namespace memplan::math {

// Coefficients run from the constant term up.
template <typename... Rest>
MEMPLAN_HOST_DEVICE inline float Polynomial(float x, float first,
                                            Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + x * Polynomial(x, rest...);
  }
}

MEMPLAN_HOST_DEVICE inline float Exp(float x) {
#ifdef __CUDA_ARCH__
  // It is built on an instruction, and is as exact.
  return expf(x);
#else
  // Masked scores are common, and arithmetic that underflows is slow.
  const bool vanishes = x < -104.0F;
  x = vanishes ? 0.0F : x;
  x = x > 89.0F ? 89.0F : x;
  // x = n ln 2 + r. Adding kRounder leaves n in the sum's low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float sum = x * 1.44269504F + kRounder;
  const float n = sum - kRounder;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float tail =
      Polynomial(r, 5.0000001201e-1F, 1.6666665459e-1F, 4.1665795894e-2F,
                 8.3334519073e-3F, 1.3981999507e-3F, 1.9875691500e-4F);
  // 2^n is applied in halves because it may itself be out of range.
  const uint32_t biased =
      BitCast<uint32_t>(sum) - BitCast<uint32_t>(kRounder) + 2 * 127;
  const uint32_t half = biased / 2;
  const float result = (tail * (r * r) + r + 1.0F) *
                       BitCast<float>(half << 23) *
                       BitCast<float>((biased - half) << 23);
  return vanishes ? 0.0F : result;
#endif
}

MEMPLAN_HOST_DEVICE inline float Tanh(float x) {
  const float size = std::fabs(x);
  const float square = x * x;
  const float small =
      size + size * square *
                 Polynomial(square, -3.33332819422e-1F, 1.33314422036e-1F,
                            -5.37397155531e-2F, 2.06390887954e-2F,
                            -5.70498872745e-3F);
  const float large = 1.0F - 2.0F / (Exp(2.0F * size) + 1.0F);
  return std::copysign(size < 0.625F ? small : large, x);
}

MEMPLAN_HOST_DEVICE inline float Erf(float x) {
  const float size = std::fabs(x);
  const float square = x * x;
  const float small =
      size * Polynomial(square, 1.128379165726710F, -3.761262582423300e-1F,
                        1.128358514861418e-1F, -2.685381193529856e-2F,
                        5.188327685732524e-3F, -8.010193625184903e-4F,
                        7.853861353153693e-5F);
  const float t = 1.0F / (1.0F + 0.3275911F * size);
  const float large =
      1.0F - t * Exp(-square) *
                 Polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F,
                            -1.453152027F, 1.061405429F);
  return std::copysign(size < 1.0F ? small : large, x);
}

MEMPLAN_HOST_DEVICE inline double Exp(double x) { return std::exp(x); }
MEMPLAN_HOST_DEVICE inline double Tanh(double x) { return std::tanh(x); }
MEMPLAN_HOST_DEVICE inline double Erf(double x) { return std::erf(x); }

}  // namespace memplan::math
