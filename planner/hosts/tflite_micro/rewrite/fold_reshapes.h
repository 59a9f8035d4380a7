#pragma once

#include <optional>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// The first subgraph without each RESHAPE that only FULLY_CONNECTED reads,
// which takes any shape as rows. Nothing if there is no such operator.
std::optional<Draft> FoldReshapes(const Model& model);

}  // namespace memplan::tflite
