// The elementwise functions, which plan.fbs defines.
#pragma once

#include <cstddef>

#include "schema/plan_generated.h"

namespace memplan {

using fb::Function;

size_t Arity(Function function);

// Whether `compute` may be kI64, and whether it may be kF32 or kF64.
bool TakesIntegers(Function function);
bool TakesFloats(Function function);

bool IsComparison(Function function);
// Whether it asks of each argument only whether that is zero.
bool IsLogical(Function function);

}  // namespace memplan
