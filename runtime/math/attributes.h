// Readings of a call's attributes on which the backends must agree. Host code.
#pragma once

#include <cmath>
#include <type_traits>

#include "runtime/math/operands.h"

namespace memplan::math {

template <typename T>
T ValueOf(const fb::Literal& literal) {
  if constexpr (std::is_integral_v<T>) {
    return literal.integer();
  } else {
    return static_cast<T>(literal.real());
  }
}

// 2 or 3 for that constant power, else 0. RMS norm squares and GPT-2's GELU
// cubes; pow would dominate both.
inline int SmallPower(const fb::Attributes& attributes) {
  if (attributes.function() != Function::kPow) return 0;
  for (const fb::Literal& literal : AsSpan(attributes.literals())) {
    if (literal.slot() == 1 && (literal.real() == 2 || literal.real() == 3)) {
      return static_cast<int>(literal.real());
    }
  }
  return 0;
}

// Of a kReduce or kScan. PyTorch casts x to y's type before it sums or
// multiplies. For bools, that makes the two "any" and "all".
inline Reduction ReductionOf(const Call& call) {
  const Reduction reduction = call.attributes->reduction();
  if (call.operands[1].dtype != DType::kBool || reduction > Reduction::kProd) {
    return reduction;
  }
  return reduction == Reduction::kSum ? Reduction::kAny : Reduction::kAll;
}

// Of a kMatmul. As in PyTorch, a bias that is multiplied by zero is not read.
inline bool HasBias(const Call& call) {
  return call.operands[2].present() && call.attributes->beta() != 0;
}

// Calls `visit` with a zero of the type that a kMatmul sums in. Integers stay
// exact, and wrap, unless something in the call is fractional.
template <typename Visitor>
auto VisitProductType(const Call& call, const Visitor& visit) {
  if (IsFloat(call.operands[0].dtype)) return VisitPrecision(call, visit);
  const auto whole = [](double x) { return x == std::trunc(x); };
  const bool exact =
      !IsFloat(call.operands[3].dtype) && whole(call.attributes->alpha()) &&
      (!HasBias(call) ||
       (!IsFloat(call.operands[2].dtype) && whole(call.attributes->beta())));
  return exact ? visit(int64_t{}) : visit(double{});
}

}  // namespace memplan::math
