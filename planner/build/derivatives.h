// The derivatives of activations.
#pragma once

#include "planner/build/pointwise.h"

namespace memplan {

// The gradient of x, where `g` is that of kSilu, kGelu, kGeluTanh or kRelu of
// x. Throws Unsupported for another function.
Pointwise ActivationGradient(Function function, const Pointwise& g,
                             const Pointwise& x);

}  // namespace memplan
