// NonMaxSuppression, whose result is padded to its bound.
#pragma once

#include <optional>
#include <stdexcept>

#include "planner/import/onnx/lower.h"

namespace memplan::onnx {

// A node would take padding for data. The message names it.
class PaddingMisread : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// For a node of the main graph whose rule has declared its result. Nothing if
// it must stay opaque.
std::optional<OnnxValue> LowerSuppression(OnnxCall& call,
                                          Dimensions& dimensions);

// Gives the node's results their padding, if an input has any.
void FollowPadding(ModelImporter& importer, const Site& site,
                   OnnxValues& results);

}  // namespace memplan::onnx
