// Functions and derivatives that no kernel has, in forms that neither overflow
// nor cancel on the way to a result that fits.
#pragma once

#include "planner/build/pointwise.h"

namespace memplan::formulas {

Pointwise Asin(const Pointwise& x);
Pointwise Acos(const Pointwise& x);
Pointwise Sinh(const Pointwise& x);
Pointwise Cosh(const Pointwise& x);
Pointwise Asinh(const Pointwise& x);
Pointwise Acosh(const Pointwise& x);
Pointwise Atanh(const Pointwise& x);

// A float that holds the square of any value of the type, such as a variance on
// the way to its root. For f64 there is none wider.
inline DType SquareType(DType dtype) {
  return dtype == DType::kF16 ? DType::kF32 : DType::kF64;
}

// scale * (x > 0 ? x : alpha * expm1(x * input_scale))
Pointwise Elu(const Pointwise& x, double alpha, double scale,
              double input_scale);

// The gradient of x, where `g` is that of kSilu, kGelu, kGeluTanh or kRelu of
// x. Throws Unsupported for another function.
Pointwise ActivationGradient(Function function, const Pointwise& g,
                             const Pointwise& x);

}  // namespace memplan::formulas
