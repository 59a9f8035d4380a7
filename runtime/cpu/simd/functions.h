// The functions of kElementwise on sheets of floats.
#pragma once

#include "runtime/cpu/row.h"

namespace memplan::cpu {

// There are always three arguments. y may be any of them, but overlaps none
// otherwise.
template <typename T>
using Loop = void (*)(const Source<T>* arguments, Size size, Sink<T> y);

inline constexpr size_t kFunctionCount = static_cast<size_t>(Function::MAX) + 1;

// The others call the C library for each element.
constexpr bool HasVectorLoop(Function function) {
  return TakesFloats(function) && function != Function::kFmod &&
         function != Function::kRemainder && function != Function::kDivFloor &&
         function != Function::kAtan2;
}

// For this processor. An element's bits depend on its own arguments alone.
Loop<float> VectorLoop(Function function);

}  // namespace memplan::cpu
