// What to build from a configuration: the flags' values, checked and resolved.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/models/spec.h"
#include "planner/models/train/lora.h"
#include "planner/parallel/pipeline.h"

namespace memplan::models {

// By a flag's name without its dashes. A switch's value is "true".
using Settings = std::map<std::string, std::string>;

enum class Mode : uint8_t { kForward, kDecode, kTrain };
enum class Checkpointing : uint8_t { kNone, kSelective, kFull };
// How AdamW's moments are stored. kMaster is as the master weights are.
enum class MomentType : uint8_t { kMaster, kBF16, kInt8 };

struct Recipe : PipelineOptions {
  Mode mode = Mode::kForward;
  int64_t batch = 1;
  int64_t seq = 0;
  DType dtype = DType::kF32;
  bool last_logits = false;
  // At most `seq`.
  int64_t prefill_chunk = 0;
  // Of what is not quantised.
  DType weight_dtype = DType::kF32;
  DType kv_dtype = DType::kF32;
  std::optional<QuantizedWeights> quantization;
  std::optional<Quantization> kv_quantization;
  // On each rank of the first stage. 0 under --text-only.
  int64_t tower_bytes = 0;

  // Divides the heads, and divides or is a multiple of the key-value heads.
  int64_t tp = 1;
  // Never with a `tp` of 1.
  bool sequence_parallel = false;
  int64_t cp = 1;
  int64_t pp = 1;
  int64_t dp = 1;
  int64_t lanes = 1;
  // How many layers each of the `pp` stages has; at least one.
  std::vector<int64_t> stage_layers;

  int64_t fsdp = 1;
  Checkpointing checkpointing = Checkpointing::kNone;
  // The driver fills in `adapted`, since names differ by family.
  Lora lora;
  // 0 is no clipping.
  double max_grad_norm = 0;
  MomentType moments = MomentType::kMaster;

  // Divides tp x fsdp x dp. 0 for a model without routed experts.
  int64_t ep = 0;
  // Leaves room only for routing that gives every expert as many tokens.
  bool balanced_routing = false;

  // Every setting that applies to the mode, for the plan to record.
  std::vector<fb::SettingT> resolved;
  // What the user should know of the defaults that were taken.
  std::vector<std::string> notes;
};

// The ring takes one of the plan's variables for each of its steps.
inline constexpr int64_t kMaxRing = 128;

// That reads back as the same number.
std::string ShortestText(double value);

// "bf16", "bfloat16", "torch.bfloat16" and the like, in any letter case.
std::optional<DType> FloatTypeNamed(llvm::StringRef name);

// Errors name the flags. `spec.dtype` is the default type, else f32.
llvm::Expected<Recipe> ResolveRecipe(const DecoderSpec& spec,
                                     const Settings& settings);

}  // namespace memplan::models
