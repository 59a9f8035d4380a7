// The entry points of --mode train, which schema/decoder_ports.h describes.
#pragma once

#include <memory>

#include "planner/models/parameters.h"

namespace memplan::models {

// Adds both to the graph of a stage. Leaves nodes for ExpandRings. If
// `repeats`, the steady part of a 1F1B schedule is a repeated stretch.
void WriteTraining(const std::shared_ptr<const Model>& model, int64_t stage,
                   bool repeats, Graph& graph);

}  // namespace memplan::models
