// Builds the graphs of a decoder's ranks.
//
// --mode forward has one entry point:
//   forward  input_ids[batch, seq] -> logits[batch, seq or 1, vocabulary]
// --mode decode has two, which share the caches. The call scalar "lane", where
// there are several, says which:
//   prefill  input_ids[batch, chunk] positions[batch] lengths[batch]
//   decode   input_ids[batch, 1]     positions[batch] lengths[batch]
//            -> logits[batch, tokens or 1, vocabulary] next_ids[batch]
// A row's first `lengths` ids are its tokens from `positions` on. Its other ids
// are ignored, and a row of length 0 leaves its cache alone. A prefill at
// position 0 clears it. `next_ids` is the first largest logit after a row's
// last token. Where RoPE follows a row's length, prefill also takes
// prompt_lengths[batch], of the whole prompts. All but the logits are i64.
//
// train/step.h has those of --mode train.
//
// Only a pipeline's first stage takes the ids, and only its last has outputs.
// Data-parallel ranks split the rows of every port.
#pragma once

#include <memory>

#include "planner/import/hf/checkpoint.h"
#include "planner/models/recipe.h"
#include "planner/ir/graph.h"

namespace memplan::hf {

// Ranks of one pipeline stage share a program. If `may_repeat`, that of a long
// training step has a repeated stretch (planner/ir/repeats.h).
llvm::Expected<Job> BuildDecoder(const Config& config, const Recipe& recipe,
                                 std::shared_ptr<Checkpoint> checkpoint,
                                 bool may_repeat);

}  // namespace memplan::hf
