// What TFLite Micro's kernels demand of options, shapes and quantisation.
#pragma once

#include <optional>
#include <string>

#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// As the end of "TFLite Micro has no SOFTMAX ...". The operator must have one
// of its kernel's signatures.
std::optional<std::string> ExceededLimit(const Model& model,
                                         const OperatorInfo& op);

}  // namespace memplan::tflite
