// The forward and backward pass of one micro-batch through a stage. A step
// holds a copy of both for each micro-batch.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "planner/models/layers.h"
#include "planner/models/train/trained_parameters.h"

namespace memplan::hf {

// What all micro-batches of a step use.
struct StepValues {
  Rotation rotation;
  // Of the last stage; see loss.h.
  Tensor target_weight;
  Tensor loss;
};

struct Microbatch {
  // Storages from this one on are a micro-batch's own, or stand-ins.
  StorageId first_storage{};
  std::vector<Node> forward;
  std::vector<Node> backward;
  std::vector<Unit> units;
  // By a parameter's stand-in.
  std::map<StorageId, StorageId> gradients;

  // Stand-ins for its rows of the first stage's ids and the last one's targets.
  std::optional<Tensor> ids;
  std::optional<Tensor> targets;
  // What comes from, and goes to, the stages before and after.
  std::optional<Tensor> input;
  std::optional<Tensor> input_gradient;
  std::optional<Tensor> output;
  std::optional<Tensor> output_gradient;
};

// `parameters` are the stage's.
Microbatch WriteMicrobatch(Stage& stage, const TrainedParameters& parameters,
                           const StepValues& shared);

}  // namespace memplan::hf
