#pragma once

#include <optional>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// The first subgraph with the stride of each 1x1 convolution that adds
// channels, such as a ResNet's shortcut, moved into a 1x1 pool before it. Then
// only the pixels that it reads, which are less than its result, need wait for
// it. Nothing if there is no such convolution.
std::optional<Draft> SubsampleFirst(const Model& model);

}  // namespace memplan::tflite
