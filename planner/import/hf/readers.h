// What the readers of a model's folder share. They throw a Refusal.
#pragma once

#include <optional>
#include <string>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/import/hf/config.h"
#include "planner/import/hf/json_fields.h"
#include "planner/import/hf/saved_weights.h"

namespace memplan::hf {

inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";

// Needs the layers. `implied` stands in for a missing quant_method.
void ReadQuantization(const JsonField& field, Config& config,
                      const char* implied = nullptr);

// Of ModelOpt's settings, only those of the cache.
void ReadModelOptCache(const JsonField& field, Config& config);

// Returns whether the folder has the file. Refusals name it.
bool ReadSideFile(const std::string& folder, const char* name,
                  llvm::function_ref<void(const JsonField&)> read);

// The PEFT adapter that transformers would load with the model, if any.
std::optional<Adapter> ReadAdapter(const std::string& folder,
                                   const Config& config);

}  // namespace memplan::hf
