// The operators that TFLite Micro registers, and what is the same for every
// use of each. Types and 64-bit sizes are those of the Python package
// 0.dev20261023182759, which is built with compression. 32-bit sizes are those
// of commit 90b983c, without it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

// The size of one of the host's structures, with 64-bit and 32-bit pointers.
// Enums have 4 bytes; a compiler that shortens them needs a little less.
struct StructBytes {
  int64_t wide = 0;
  int64_t narrow = wide;

  constexpr int64_t On(fb::Target target) const {
    return target == fb::Target::kAmd64 ? wide : narrow;
  }
};

inline constexpr StructBytes kPointerBytes = {8, 4};
inline constexpr StructBytes kEvalTensorBytes = {24, 12};

struct Kernel {
  std::string_view name;
  // The operands that it takes, as in "T int32! T? -> T", with ";" between
  // alternatives. A word gives types, with "|" between them, or is "any". After
  // it, "!" means a constant, "?" that it may be omitted and "*" any number.
  std::string_view signatures;
  // What T may be. It is the same throughout an operator.
  std::string_view types = "any";
  // Of a builtin's parsed options.
  StructBytes options;
  // Of the structure that its Init allocates.
  StructBytes data;
  // The operands of which Prepare makes a temporary TfLiteTensor: a digit is an
  // input, "y" the first result, and "*" every operand.
  std::string_view opened = "*";
  // Of any operand.
  size_t max_rank = 6;
};

// Null if the host does not register it.
const Kernel* FindKernel(const OperatorInfo& op);

}  // namespace memplan::tflite
