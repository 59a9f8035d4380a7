// Builds the forward and backward pass of one micro-batch through a stage.
#pragma once

#include <optional>

#include "planner/models/decoder_builder.h"
#include "planner/models/train/trained_parameters.h"
#include "planner/parallel/pipeline.h"

namespace memplan::models {

// What all micro-batches of a step use.
struct StepValues {
  Rotation rotation;
  // The rows of all micro-batches, on the first and on the last stage.
  std::optional<Tensor> ids;
  std::optional<Tensor> targets;
  // Of the last stage; see loss.h.
  Tensor target_weight;
  Tensor loss;
};

// `parameters` are the stage's.
Microbatch WriteMicrobatch(Stage& stage, const TrainedParameters& parameters,
                           const StepValues& shared);

}  // namespace memplan::models
