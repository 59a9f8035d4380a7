// The parameters of a training step: an FSDP unit for each layer, and one for
// either end of the model.
#pragma once

#include "planner/models/decoder_builder.h"

namespace memplan::models {

// A placeholder of the type that is computed with, which joins the stage's
// units. A buffer is state of its own.
Tensor TrainedParameter(DecoderBuilder& build, const Parameter& parameter);

// `weight` stores a frozen parameter, or a part of a quantised one. Where ranks
// shard parameters, it becomes a placeholder and joins the units too.
void ShardFrozen(DecoderBuilder& build, const Parameter& parameter,
                 const Tensor& weight);

// Lays those units out and adds their shards, after the last TrainedParameter.
std::vector<FsdpUnit> MakeUnits(DecoderBuilder& build);

// Has no steps. Its outputs are the parameters, by their names in the
// checkpoint.
EntryPoint ParametersEntry(const Stage& stage,
                           const std::vector<FsdpUnit>& units);

}  // namespace memplan::models
