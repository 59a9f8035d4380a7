// The functions of kElementwise, on float, double and int64_t.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/math/elementary.h"
#include "schema/plan_generated.h"

namespace memplan::math {

// Integers wrap.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
MEMPLAN_HOST_DEVICE inline T Add(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + b);
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Mul(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * b);
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Neg(T a) {
  return static_cast<T>(-static_cast<Wrapping<T>>(a));
}

template <typename T>
MEMPLAN_HOST_DEVICE inline bool IsNan(T a) {
  return a != a;  // NOLINT(misc-redundant-expression): integers too.
}

// NaN wins.
template <typename T>
MEMPLAN_HOST_DEVICE inline T Maximum(T a, T b) {
  const T larger = a < b ? b : a;
  return IsNan(b) ? b : larger;
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Minimum(T a, T b) {
  const T smaller = b < a ? b : a;
  return IsNan(b) ? b : smaller;
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T DivTrunc(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    return b == -1 ? Neg(a) : a / b;
  } else {
    return std::trunc(a / b);
  }
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Fmod(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 || b == -1 ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

// Whether a truncating division by b that left `rest` went above the floor.
template <typename T>
MEMPLAN_HOST_DEVICE inline bool RoundedUp(T rest, T b) {
  return rest != 0 && (rest < 0) != (b < 0);
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Remainder(T a, T b) {
  const T rest = Fmod(a, b);
  return RoundedUp(rest, b) ? rest + b : rest;
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T DivFloor(T a, T b) {
  const T rest = Fmod(a, b);
  const T excess = RoundedUp(rest, b) ? 1 : 0;
  if constexpr (std::is_integral_v<T>) {
    return DivTrunc(a, b) - excess;
  } else {
    // As in Python. floor(a / b) is one too high where a / b rounds up to a
    // whole number, as 1 / 0.1 does.
    if (b == 0) return a / b;
    const T quotient = (a - rest) / b - excess;
    if (quotient == 0) return std::copysign(T{0}, a / b);
    const T whole = std::floor(quotient);
    return quotient - whole > T{0.5} ? whole + 1 : whole;
  }
}

MEMPLAN_HOST_DEVICE inline int64_t IntegerPow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t result = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) result = Mul(result, base);
    base = Mul(base, base);
  }
  return result;
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Clamp(T a, T low, T high) {
  return Minimum(Maximum(a, low), high);
}

// The function is a template argument so that a loop holds its code alone.
// clang-format off
#define MEMPLAN_CASE(name, ...) \
  if constexpr (F == fb::Function::name) return static_cast<T>(__VA_ARGS__)

template <fb::Function F, typename T>
MEMPLAN_HOST_DEVICE inline T ApplyToIntegers(T a, [[maybe_unused]] T b) {
  MEMPLAN_CASE(kAbs, a < 0 ? Neg(a) : a);
  MEMPLAN_CASE(kIsInf, false);
  MEMPLAN_CASE(kPow, IntegerPow(a, b));
  MEMPLAN_CASE(kBitwiseNot, ~a);
  MEMPLAN_CASE(kBitwiseAnd, a & b);
  MEMPLAN_CASE(kBitwiseOr, a | b);
  MEMPLAN_CASE(kBitwiseXor, a ^ b);
  MEMPLAN_CASE(kShiftLeft, b < 0 || b > 63 ? 0 : static_cast<uint64_t>(a) << b);
  MEMPLAN_CASE(kShiftRight, a >> (b < 0 || b > 63 ? 63 : b));
  return a;  // The roundings.
}

template <fb::Function F, typename E, typename T>
MEMPLAN_HOST_DEVICE inline T ApplyToFloats(T a, [[maybe_unused]] T b,
                                           [[maybe_unused]] T c) {
  MEMPLAN_CASE(kAbs, std::fabs(a));
  MEMPLAN_CASE(kFloor, std::floor(a));
  MEMPLAN_CASE(kCeil, std::ceil(a));
  MEMPLAN_CASE(kRound, std::nearbyint(a));
  MEMPLAN_CASE(kTrunc, std::trunc(a));
  MEMPLAN_CASE(kReciprocal, 1 / a);
  MEMPLAN_CASE(kSqrt, std::sqrt(a));
  MEMPLAN_CASE(kRsqrt, 1 / std::sqrt(a));
  MEMPLAN_CASE(kExp, E::Exp(a));
  MEMPLAN_CASE(kExpm1, E::Expm1(a));
  MEMPLAN_CASE(kLog, E::Log(a));
  MEMPLAN_CASE(kLog1p, E::Log1p(a));
  MEMPLAN_CASE(kLog2, E::Log2(a));
  MEMPLAN_CASE(kSin, E::Sin(a));
  MEMPLAN_CASE(kCos, E::Cos(a));
  MEMPLAN_CASE(kTan, E::Tan(a));
  MEMPLAN_CASE(kTanh, E::Tanh(a));
  MEMPLAN_CASE(kErf, E::Erf(a));
  // Its logarithm may be taken, so it must not reach 0 early.
  MEMPLAN_CASE(kSigmoid, 1 / (1 + E::Exp(-a)));
  MEMPLAN_CASE(kSilu, a / E::OnePlusExp(-a));
  MEMPLAN_CASE(kGelu, a * E::NormalCdf(a));
  // (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi).
  MEMPLAN_CASE(kGeluTanh, a / E::OnePlusExp(T(-1.5957691216057308) *
                                            (a + T(0.044715) * a * a * a)));
  MEMPLAN_CASE(kHardSigmoid, E::Sixth(Clamp<T>(a + 3, 0, 6)));
  MEMPLAN_CASE(kHardSwish, a * E::Sixth(Clamp<T>(a + 3, 0, 6)));
  MEMPLAN_CASE(kMish, a * E::Tanh(E::Log1p(E::Exp(a))));
  MEMPLAN_CASE(kIsInf, std::fabs(a) == T(INFINITY));
  MEMPLAN_CASE(kDiv, a / b);
  MEMPLAN_CASE(kPow, E::Pow(a, b));
  MEMPLAN_CASE(kAtan2, std::atan2(a, b));
  MEMPLAN_CASE(kLeakyRelu, a > 0 ? a : a * b);
  MEMPLAN_CASE(kElu, a > 0 ? a : b * E::Expm1(a));
  // Each form is exact at its own end.
  MEMPLAN_CASE(kLerp, std::fabs(c) < T(0.5) ? a + c * (b - a)
                                            : b - (b - a) * (1 - c));
  MEMPLAN_CASE(kSoftplus, a * b > c ? a : E::Log1p(E::Exp(a * b)) / b);
  MEMPLAN_CASE(kRoundAway, std::round(a));
  MEMPLAN_CASE(kQuantize, std::nearbyint(a / b) + c);
  MEMPLAN_CASE(kDequantize, (a - c) * b);
  return a;
}

// Meaningful where TakesIntegers or TakesFloats allows T. Arguments beyond the
// function's arity are ignored.
template <fb::Function F, typename T, typename E = Elementary<T>>
MEMPLAN_HOST_DEVICE inline T Apply(T a, T b, [[maybe_unused]] T c) {
  MEMPLAN_CASE(kNeg, Neg(a));
  MEMPLAN_CASE(kSign, (a > 0) - (a < 0));
  MEMPLAN_CASE(kRelu, a < 0 ? 0 : a);
  MEMPLAN_CASE(kLogicalNot, a == 0);
  MEMPLAN_CASE(kIsNan, IsNan(a));
  MEMPLAN_CASE(kAdd, Add(a, b));
  MEMPLAN_CASE(kSub, Add(a, Neg(b)));
  MEMPLAN_CASE(kMul, Mul(a, b));
  MEMPLAN_CASE(kDivFloor, DivFloor(a, b));
  MEMPLAN_CASE(kDivTrunc, DivTrunc(a, b));
  MEMPLAN_CASE(kRemainder, Remainder(a, b));
  MEMPLAN_CASE(kFmod, Fmod(a, b));
  MEMPLAN_CASE(kMinimum, Minimum(a, b));
  MEMPLAN_CASE(kMaximum, Maximum(a, b));
  MEMPLAN_CASE(kEq, a == b);
  MEMPLAN_CASE(kNe, a != b);
  MEMPLAN_CASE(kLt, a < b);
  MEMPLAN_CASE(kLe, a <= b);
  MEMPLAN_CASE(kGt, a > b);
  MEMPLAN_CASE(kGe, a >= b);
  MEMPLAN_CASE(kLogicalAnd, a != 0 && b != 0);
  MEMPLAN_CASE(kLogicalOr, a != 0 || b != 0);
  MEMPLAN_CASE(kLogicalXor, (a != 0) != (b != 0));
  MEMPLAN_CASE(kMulAdd, Add(a, Mul(b, c)));
  MEMPLAN_CASE(kWhere, a != 0 ? b : c);
  MEMPLAN_CASE(kClamp, Clamp(a, b, c));
  if constexpr (std::is_integral_v<T>) {
    return ApplyToIntegers<F>(a, b);
  } else {
    return ApplyToFloats<F, E>(a, b, c);
  }
}

#undef MEMPLAN_CASE
// clang-format on

}  // namespace memplan::math
