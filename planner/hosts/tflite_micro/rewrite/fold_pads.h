#pragma once

#include <optional>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// The first subgraph without each PAD or PADV2 whose readers, convolutions and
// maximum pools, all give the same bits with SAME padding instead. Nothing if
// there is no such operator.
std::optional<Draft> FoldPads(const Model& model);

}  // namespace memplan::tflite
