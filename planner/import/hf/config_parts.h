// What the readers of a config.json's parts share. They throw a Refusal.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/import/hf/config.h"
#include "planner/import/hf/json_fields.h"

namespace memplan::hf {

// No matrix then passes 2^47 bytes, nor all of them 2^60.
inline constexpr int64_t kMaxConfigLayers = 1024;
inline constexpr int64_t kMaxConfigWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxConfigVocabulary = int64_t{1} << 24;
inline constexpr int64_t kMaxConfigPositions = int64_t{1} << 30;

// "bf16", "bfloat16", "torch.bfloat16" and the like, in any letter case.
std::optional<DType> FloatTypeNamed(llvm::StringRef name);

// Each needs the sizes in `config`.
Config::RopeScaling ReadRopeScaling(const JsonField& root,
                                    const Config& config);
// `implied` stands in for a missing quant_method.
void ReadQuantization(const JsonField& field, Config& config,
                      const char* implied = nullptr);

}  // namespace memplan::hf
