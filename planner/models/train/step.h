// The entry points of --mode train.
//
//   train       input_ids[rows, seq] adamw[5] targets[rows, seq] -> loss
//   parameters  -> each parameter, by its name in the checkpoint
//
// `rows` is batch x microbatches x fsdp x dp. A target is the token that
// follows the id at its place, or -100 if that does not count. The loss is the
// mean over those that do, before the update. adamw.h says what `adamw` holds.
#pragma once

#include <memory>

#include "planner/models/parameters.h"

namespace memplan::hf {

// Each is a copy of a pass's nodes.
inline constexpr int64_t kMaxMicrobatches = 4096;

// Adds both to the graph of a stage. Leaves nodes for ExpandRings. If
// `repeats`, the steady part of a 1F1B schedule is a repeated stretch.
void WriteTraining(const std::shared_ptr<const Model>& model, int64_t stage,
                   bool repeats, Graph& graph);

}  // namespace memplan::hf
