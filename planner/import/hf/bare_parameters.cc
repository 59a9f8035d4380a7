#include "planner/import/hf/bare_parameters.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"
#include "planner/models/linear.h"

namespace memplan::hf {
namespace {

constexpr const char* kTypesLikeMixtral[] = {"minimax_m2", "mixtral"};
constexpr const char* kTypesLikeQwen[] = {
    "deepseek_v2",   "deepseek_v3", "deepseek_v32", "glm4_moe",
    "glm4_moe_lite", "glm4v_moe",   "glm_moe_dsa",  "kimi_k2",
    "olmoe",         "qwen2_moe",   "qwen3_moe",    "qwen3_next"};

constexpr struct {
  const char* own;
  const char* of_mixtral;
  const char* parameter;
  // Which of how many parts of the parameter it is.
  int64_t part;
  int64_t parts;
} kExpertTargets[] = {{"gate_proj", "w1", "gate_up_proj", 0, 2},
                      {"up_proj", "w3", "gate_up_proj", 1, 2},
                      {"down_proj", "w2", "down_proj", 0, 1}};

using models::ParentOf;

}  // namespace

std::string TargetPlace::FactorModule(bool adapts_down) const {
  if (!stacked) return Module(0);
  return ParentOf(name) +
         (is_gate_and_up() && adapts_down ? ".base_layer" : "");
}

std::string NameInModules(const Config& config, const std::string& name) {
  llvm::StringRef inside = name;
  if (inside == kHeadName) return config.head_module + ".weight";
  if (!inside.consume_front("model.")) return name;
  return config.decoder_module + "." + inside.str();
}

bool AdaptsBareParameters(const Config& config) {
  return llvm::is_contained(kTypesLikeMixtral, config.model_type) ||
         llvm::is_contained(kTypesLikeQwen, config.model_type);
}

std::optional<TargetPlace> FindBareParameter(const Config& config,
                                             const std::string& name,
                                             const Dims& shape) {
  if (!AdaptsBareParameters(config)) return std::nullopt;
  const std::string whole = NameInModules(config, name);
  if (name.ends_with(".mlp.gate.weight")) {
    return TargetPlace{{.name = whole,
                        .rows = shape[0],
                        .columns = shape[1],
                        .period = shape[0]},
                       ParentOf(whole)};
  }
  const bool is_mixtral =
      llvm::is_contained(kTypesLikeMixtral, config.model_type);
  for (const auto& row : kExpertTargets) {
    if (!name.ends_with(std::string(".mlp.experts.") + row.own + ".weight"))
      continue;
    const std::string experts = ParentOf(ParentOf(whole)) + ".";
    return TargetPlace{{.name = experts + row.parameter,
                        .stacked = true,
                        .experts = shape[0],
                        .rows = shape[1],
                        .columns = shape[2],
                        .period = row.parts * shape[1],
                        .first = row.part * shape[1]},
                       experts + (is_mixtral ? row.of_mixtral : row.own)};
  }
  return std::nullopt;
}

std::string DownOfExperts(const std::string& module) {
  return ParentOf(module) + ".down_proj";
}

}  // namespace memplan::hf
