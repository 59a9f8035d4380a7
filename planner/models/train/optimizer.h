// The end of a training step: gradient clipping and AdamW.
#pragma once

#include <span>

#include "planner/models/decoder_builder.h"

namespace memplan::models {

// Updates the units that are not frozen, once `sharded` has the step's
// gradients, and counts the step in state. `settings` is the port
// decoder_ports::kAdamW.
void WriteUpdate(DecoderBuilder& build, const Tensor& settings,
                 std::span<const FsdpUnit> units, ShardedUnits& sharded);

}  // namespace memplan::models
