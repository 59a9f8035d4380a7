#include "planner/import/hf/experts_config.h"

#include <optional>

namespace memplan::hf {
namespace {

constexpr ExpertKeys kQwenExpertKeys = {.count = "num_experts",
                                        .count_alias = "num_local_experts",
                                        .width = "moe_intermediate_size"};

int64_t ReadExpertCount(FamilyReader& in, const ExpertKeys& keys,
                        int64_t least) {
  const auto read = [&](const char* key) {
    return in.Size(key, models::kMaxWidth, least);
  };
  if (keys.count_alias == nullptr || !in.root.Has(keys.count_alias))
    return read(keys.count);
  const int64_t count = read(keys.count_alias);
  if (in.root.Has(keys.count) && read(keys.count) != count) {
    in[keys.count].Reject(Format("but '{0}', which means the same, is {1}",
                                 keys.count_alias, count));
  }
  return count;
}

}  // namespace

models::Experts ReadExperts(FamilyReader& in, const ExpertKeys& keys) {
  models::Experts experts;
  const int64_t count = experts.router.experts = ReadExpertCount(in, keys, 1);
  experts.router.chosen = in.Size(keys.chosen);
  if (experts.router.chosen > count)
    in[keys.chosen].Reject(Format("but there are only {0} experts", count));
  // Their stacked matrices are then no larger than an embedding may be.
  experts.expert.intermediate = in.Size(keys.width);
  if (count * experts.expert.intermediate > models::kMaxVocabulary) {
    Refuse("'{0}' times '{1}' passes the limit of {2}", keys.count, keys.width,
           models::kMaxVocabulary);
  }
  if (keys.activation != nullptr)
    experts.expert.activation = in.ReadActivation(keys.activation);
  return experts;
}

void ReadBalancingLoss(FamilyReader& in) {
  // Every family's default is positive.
  const std::optional<JsonField> rate = in.root.Find("router_aux_loss_coef");
  if (!rate || rate->Truthy())
    in.LacksInTraining("output_router_logits", "auxiliary loss for routers");
}

models::Experts ReadQwenExperts(FamilyReader& in) {
  ReadBalancingLoss(in);
  return ReadExperts(in, kQwenExpertKeys);
}

void ReadQwenSharedExpert(FamilyReader& in, models::Experts& experts) {
  const int64_t width =
      in.Size("shared_expert_intermediate_size", models::kMaxWidth, 0);
  if (width == 0) return;
  experts.shared = {width, experts.expert.activation};
  experts.shared_gate = true;
  in.config.saved.Rename("mlp.shared_experts", "mlp.shared_expert");
}

std::vector<models::FeedForward> ReadQwenBlocks(
    FamilyReader& in, models::Experts (*read)(FamilyReader&)) {
  const std::vector<bool> dense = ReadLayerNumbers(in, "mlp_only_layers");
  const int64_t step = in["decoder_sparse_step"].Int(1, INT64_MAX);
  std::optional<models::Experts> experts;
  if (ReadExpertCount(in, kQwenExpertKeys, 0) > 0) experts = read(in);
  std::vector<models::FeedForward> blocks;
  for (int64_t layer = 0; layer < std::ssize(dense); ++layer) {
    if (experts && !dense[layer] && (layer + 1) % step == 0) {
      blocks.emplace_back(*experts);
    } else {
      blocks.emplace_back(in.ReadMlp());
    }
  }
  return blocks;
}

models::Experts ReadCorrectedExperts(FamilyReader& in, const ExpertKeys& keys) {
  models::Experts experts = ReadExperts(in, keys);
  models::Router& router = experts.router;
  router.scoring = models::Scoring::kSigmoid;
  router.corrected = router.wide = true;
  router.normalized = in.Flag("norm_topk_prob");
  router.scale = in["routed_scaling_factor"].Real();
  ReadExpertGroups(in, 2, router);
  return experts;
}

void ReadExpertGroups(FamilyReader& in, int64_t leaders,
                      models::Router& router) {
  const int64_t count = in.Size("n_group");
  const int64_t kept = in.Size("topk_group", count);
  if (router.experts % count != 0) {
    in["n_group"].Reject(
        Format("which does not divide the {0} experts", router.experts));
  }
  if (kept == count) return;
  const int64_t size = router.experts / count;
  if (size < leaders)
    in["n_group"].Reject(Format("but a group needs {0} experts", leaders));
  if (kept * size < router.chosen) {
    in["topk_group"].Reject(
        Format("which leaves {0} experts to choose {1} from", kept * size,
               router.chosen));
  }
  router.groups = {count, kept, leaders};
}

void ReadSharedExperts(FamilyReader& in, models::Experts& experts) {
  const int64_t width = experts.expert.intermediate;
  const int64_t count =
      in.Size("n_shared_experts", models::kMaxWidth / width, 0);
  if (count > 0) experts.shared = {count * width, experts.expert.activation};
}

void DescribeGraniteBlocks(SavedForm& saved, const std::string& shared) {
  saved.Fuse("shared_mlp.input_linear",
             {shared + ".gate_proj", shared + ".up_proj"});
  saved.Rename(shared + ".down_proj", "shared_mlp.output_linear");
  saved.Rename("mlp", "block_sparse_moe");
  saved.Rename("gate", "router");
  saved.Rename("router", "router.layer");
  saved.Rename("experts.gate_up_proj", "input_linear");
  saved.Rename("experts.down_proj", "output_linear");
}

std::vector<bool> ReadLayerNumbers(FamilyReader& in, const char* key) {
  std::vector<bool> listed(in.Layers());
  const std::optional<JsonField> list = in.Find(key);
  if (!list) return listed;
  for (const JsonField& item : list->Items()) {
    // A model that was cut short may keep its whole list.
    const int64_t layer = item.Int(0, INT64_MAX);
    if (layer < std::ssize(listed)) listed[layer] = true;
  }
  return listed;
}

}  // namespace memplan::hf
