#pragma once

#include <optional>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// The first subgraph without each RESHAPE that only FULLY_CONNECTED reads,
// which takes any shape as rows. Nothing if there is no such operator.
std::optional<Draft> FoldReshapes(const Model& model);

// Converters run a 1-D convolution on an image [N, 1, T, C], and reshape it to
// the sequence [N, T, C] for a pad, sum or activation before the next. In this
// subgraph those take the image, so that stripes pass through them. Nothing
// unless that leaves fewer operators.
std::optional<Draft> KeepSequencesAsImages(const Model& model);

}  // namespace memplan::tflite
