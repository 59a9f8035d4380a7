// Calls that do not lower to primitives, and values that only the file sizes.
#pragma once

#include <string>
#include <vector>

#include "planner/import/onnx/call.h"
#include "planner/import/onnx/dimensions.h"
#include "planner/import/onnx/importer.h"

namespace memplan::onnx {

// Refuses what is not a tensor.
void CheckIsTensor(const ValueInfo& info);

// A result's type and shape, without a tensor: what the rule has declared,
// completed from --dim, `value_info` and its range. If they do not suffice, the
// shape is a guess, and `dimensions` notes `why` the rule could not tell.
OnnxValue SizeResult(const OnnxCall& call, size_t index, Dimensions& dimensions,
                     const std::string& why);

// A step that an embedder's kernel for the call's operator would run.
Node OpaqueStep(const OnnxCall& call, std::vector<Operand> operands,
                OriginId origin);

// The whole call as one such step. Gives its results.
OnnxValues LowerOpaque(OnnxCall& call, Dimensions& dimensions, bool may_alias,
                       const std::string& why);

}  // namespace memplan::onnx
