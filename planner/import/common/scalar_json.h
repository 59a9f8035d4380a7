#pragma once

#include <cmath>

#include "llvm/Support/JSON.h"
#include "planner/ir/scalar.h"

namespace memplan {

// For an opaque step's arguments. What JSON has no number for is a string.
inline llvm::json::Value ScalarJson(Scalar number) {
  if (number.dtype == DType::kBool) return number.integer != 0;
  if (!number.is_real()) return number.integer;
  if (std::isnan(number.real)) return "NaN";
  if (std::isinf(number.real)) {
    return number.real < 0 ? "-Infinity" : "Infinity";
  }
  return number.real;
}

}  // namespace memplan
