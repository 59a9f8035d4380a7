// The entry points of a stage that schema/decoder_ports.h describes.
#pragma once

#include <memory>

#include "planner/models/decoder_builder.h"

namespace memplan::models {

EntryPoint WriteForward(Stage& stage);
// Prefill, or else decode.
EntryPoint WriteCached(Stage& stage, bool prefills);

// Adds both entry points of --mode train to the graph of a stage. `repeats` is
// as in PipelineOptions.
void WriteTraining(const std::shared_ptr<const Model>& model, int64_t stage,
                   bool repeats, Graph& graph);

}  // namespace memplan::models
