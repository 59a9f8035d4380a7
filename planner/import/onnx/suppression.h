// NonMaxSuppression runs where its result may be padded to its bound.
#pragma once

#include <optional>

#include "planner/import/onnx/lower.h"

namespace memplan::onnx {

// For a node of the main graph whose rule has declared its result. Nothing if
// it must stay opaque, as when a later node would take the padding for boxes.
std::optional<OnnxValue> LowerSuppression(OnnxCall& call,
                                          Dimensions& dimensions);

}  // namespace memplan::onnx
