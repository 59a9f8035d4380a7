// Conditions that only a run can decide. One that does not hold ends the run,
// which reports `failure`.
#pragma once

#include <string>

#include "planner/build/builder.h"

namespace memplan {

// `failed` is an i32 of rank 0: 1 if the condition does not hold, else 0.
void FailIf(Builder& build, const Tensor& failed, std::string failure);

// These two read each stored element of `x`, however often it is broadcast, and
// need only a few bytes.
void AssertNoZero(Builder& build, const Input& x, std::string failure);
// From 0 to 1, which NaN is not.
void AssertProbabilities(Builder& build, const Tensor& x, std::string failure);

inline constexpr const char* kIntegerDivisionByZero =
    "integer division or remainder by zero";

}  // namespace memplan
