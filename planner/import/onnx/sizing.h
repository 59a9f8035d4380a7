// How far a value's shape can be relied on.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "planner/ir/refusal.h"

namespace memplan::onnx {

// Of a shape, and of the elements of a constant that is computed from one. A
// result takes the least certain of its inputs'.
struct Sizing {
  enum Kind : uint8_t {
    kExact,
    // At most this, as a flag or the file says.
    kStated,
    // At most this, as follows from an operator's inputs.
    kDerived,
    // A constant that may be larger when a derived extent stays below its
    // bound, as `100 - count` is. It must not decide a shape.
    kOpposed,
  };

  Kind kind = kExact;
  // The axis whose bound it follows from, as --dim names it. May be empty.
  std::string axis;

  bool exact() const { return kind == kExact; }
  void Merge(const Sizing& other) {
    if (other.kind > kind) *this = other;
  }
};

// What an extent that depends on data can be.
struct ExtentRange {
  int64_t least = 0;
  int64_t most = 0;
};

template <typename... Values>
[[noreturn]] void RefuseShapes(const char* format, Values&&... values) {
  throw Misfit(Format(format, std::forward<Values>(values)...));
}

}  // namespace memplan::onnx
