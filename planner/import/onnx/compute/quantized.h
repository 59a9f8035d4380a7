// ONNX's quantised types, as integers that steps compute on.
#pragma once

#include "planner/build/affine.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {

// A packed type is spread over bytes, and a uint16 is an i16 that is 32,768
// lower.
struct IntegerForm {
  DType dtype = DType::kI8;
  Bounds bounds;
  // What a stored 0 becomes.
  int32_t zero = 0;
};

// Unsupported for floats, however narrow.
IntegerForm IntegerFormOf(Type type);

// An input in that form.
Tensor StoredIntegers(OnnxCall& call, size_t input);

// The inputs that hold a scale and a zero point. Either may be absent.
struct QParamInputs {
  std::optional<size_t> scale;
  size_t zero_point = 0;
};

// A temporary with the input's real numbers. A list of scales lies along
// `axis`.
Tensor Dequantized(OnnxCall& call, size_t input, QParamInputs inputs,
                   int64_t axis, DType dtype);

}  // namespace memplan::onnx
