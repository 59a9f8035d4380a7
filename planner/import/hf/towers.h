// A multimodal model's config: the decoder inside it, and the weights of the
// towers that turn images or sound into its tokens. All of this throws a
// Refusal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/import/hf/checkpoint.h"
#include "planner/import/hf/config.h"
#include "planner/import/hf/json_fields.h"

namespace memplan::hf {

// The config of the decoder alone, with what the whole model's says of it.
// Nothing if the model is not multimodal.
std::optional<llvm::json::Value> UnwrapDecoder(
    const llvm::json::Value& document, std::vector<std::string>& notes);

// Adds the whole model's head and towers to its decoder in `config`. If the
// towers cannot be counted it records why, since --text-only needs no count.
void ReadWrapper(const JsonField& root, Config& config);

// Where the checkpoint has all the towers' headers, they replace that count.
// `has_unread` is whether it has tensors of no known part of the model.
void MeasureTowers(const SavedTensors& tensors, bool has_unread,
                   Config& config);

}  // namespace memplan::hf
