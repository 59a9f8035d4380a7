// Builds the graphs of a decoder's ranks, with the entry points that
// schema/decoder_ports.h describes.
#pragma once

#include <memory>

#include "planner/ir/graph.h"
#include "planner/models/recipe.h"
#include "planner/models/spec.h"

namespace memplan::models {

// Ranks of one pipeline stage share a program. If `may_repeat`, that of a long
// training step has a repeated stretch (planner/ir/repeats.h). `on_built` may
// change each program before the next one is built.
llvm::Expected<Job> BuildDecoder(
    const DecoderSpec& spec, const Recipe& recipe,
    std::shared_ptr<WeightSource> weights, bool may_repeat,
    llvm::function_ref<void(Graph&)> on_built = {});

}  // namespace memplan::models
