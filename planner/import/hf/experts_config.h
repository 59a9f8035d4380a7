// A config's keys for experts, in the styles that families share. All of this
// throws a Refusal.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/import/hf/family_reader.h"
#include "planner/models/experts.h"

namespace memplan::hf {

struct ExpertKeys {
  const char* count = "num_local_experts";
  // Another name that transformers takes for it, if any.
  const char* count_alias = "num_experts";
  const char* chosen = "num_experts_per_tok";
  const char* width = "intermediate_size";
  // Null for a family that has none.
  const char* activation = "hidden_act";
};

// Gated experts behind a normalised softmax, as Mixtral has them.
models::Experts ReadExperts(FamilyReader& in, const ExpertKeys& keys = {});

// For a family that adds an auxiliary loss to balance its experts.
void ReadBalancingLoss(FamilyReader& in);

// As Qwen's families have them, with their auxiliary loss. The router is
// normalised; some of them let norm_topk_prob say otherwise.
models::Experts ReadQwenExperts(FamilyReader& in);
// Adds the shared expert, with its gate and its saved name.
void ReadQwenSharedExpert(FamilyReader& in, models::Experts& experts);
// For each layer, the experts or else an MLP, by mlp_only_layers and
// decoder_sparse_step. `read` is called only if the model has experts.
std::vector<models::FeedForward> ReadQwenBlocks(
    FamilyReader& in, models::Experts (*read)(FamilyReader&));

inline constexpr ExpertKeys kDeepSeekExpertKeys = {
    .count = "n_routed_experts",
    .count_alias = "num_local_experts",
    .width = "moe_intermediate_size"};

// As DeepSeek V3 has them: a wide router with sigmoids, a correction, groups
// and a scale. They lack a shared expert.
models::Experts ReadCorrectedExperts(
    FamilyReader& in, const ExpertKeys& keys = kDeepSeekExpertKeys);
// n_group and topk_group, where a group's `leaders` best scores count.
void ReadExpertGroups(FamilyReader& in, int64_t leaders,
                      models::Router& router);
// Adds one that is n_shared_experts times as wide as a routed one, unless that
// is 0.
void ReadSharedExperts(FamilyReader& in, models::Experts& experts);

// How Granite saves its experts, and the MLP `shared` that every token passes.
void DescribeGraniteBlocks(SavedForm& saved, const std::string& shared);

// For each layer, whether the key lists its number.
std::vector<bool> ReadLayerNumbers(FamilyReader& in, const char* key);

}  // namespace memplan::hf
