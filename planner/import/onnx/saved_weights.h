#pragma once

#include <vector>

#include "planner/import/onnx/model.h"

namespace memplan::onnx {

// Every initializer and tensor attribute, used or not, in subgraphs and
// functions too. Shapes and axes are no weights, and are left out.
std::vector<SavedWeight> ListSavedWeights(const Model& model);

}  // namespace memplan::onnx
