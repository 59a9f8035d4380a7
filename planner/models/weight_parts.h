// The part of a parameter that one rank holds, from the model's files.
#pragma once

#include <cstdint>

#include "planner/models/decoder_builder.h"

namespace memplan::models {

// Gives the elements of the parameter's LocalShape that a Rank::shard has.
llvm::Error ReadWeightPart(const Model& model, const Parameter& parameter,
                           uint32_t shard, DType dtype, ByteSink sink);

}  // namespace memplan::models
