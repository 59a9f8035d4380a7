// Families with latent attention.
#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "planner/import/hf/experts_config.h"
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

using models::Experts;
using models::LatentAttention;

// YaRN scales only the features that RoPE turns. These families also scale the
// whole score.
double ReadScoreMagnitude(const FamilyReader& in, const models::Rope& rope) {
  if (rope.type == "default") return 1;
  const JsonField keys =
      in.root[in.root.FindSet("rope_scaling") ? "rope_scaling"
                                              : "rope_parameters"];
  const std::optional<JsonField> rate = keys.FindSet("mscale_all_dim");
  if (!rate) return 1;
  const double growth = YarnGrowth(keys["factor"].Positive(), rate->Positive());
  return growth * growth;
}

LatentAttention ReadLatentAttention(FamilyReader& in, bool interleaved) {
  // transformers saves these, and derives them again. They are no slips.
  for (const char* derived : {"head_dim", "qk_head_dim"}) {
    if (in.root.Has(derived)) in.Find(derived);
  }
  LatentAttention attention{.heads = in.Size("num_attention_heads"),
                            .query_rank = in.SizeOr("q_lora_rank", 0),
                            .rank = in.Size("kv_lora_rank"),
                            .plain_size = in.Size("qk_nope_head_dim"),
                            .rope_size = in.Size("qk_rope_head_dim"),
                            .value_size = in.Size("v_head_dim"),
                            .biased = in.Flag("attention_bias")};
  if (attention.Width() > models::kMaxWidth) {
    Refuse(
        "'num_attention_heads' times a head's features ('kv_lora_rank', "
        "'qk_nope_head_dim', 'qk_rope_head_dim', 'v_head_dim') passes the "
        "limit of {0}",
        models::kMaxWidth);
  }
  if (attention.rope_size % 2 != 0)
    in["qk_rope_head_dim"].Reject("but RoPE needs an even number");
  if (const auto shared = in.Find("num_key_value_heads");
      shared && shared->Int(1, models::kMaxWidth) != attention.heads) {
    in.config.notes.emplace_back(
        "Latent attention has keys for every head, so num_key_value_heads "
        "changes nothing");
  }
  attention.rope =
      in.ReadRope(attention.rope_size, {.interleaved = interleaved});
  attention.scale = ReadScoreMagnitude(in, in.config.ropes[attention.rope]) /
                    std::sqrt(static_cast<double>(attention.plain_size +
                                                  attention.rope_size));
  return attention;
}

// For a family that has no other kind of RoPE.
LatentAttention ReadInterleavedAttention(FamilyReader& in) {
  in.NoteUnappliedSwitch("rope_interleave", true,
                         "RoPE turns neighbouring features");
  return ReadLatentAttention(in, /*interleaved=*/true);
}

LatentAttention ReadSparseAttention(FamilyReader& in,
                                    bool interleaved_indexer) {
  LatentAttention attention = ReadInterleavedAttention(in);
  attention.query_rank = in.Size("q_lora_rank");
  models::Indexer& indexer = attention.indexer.emplace(models::Indexer{
      .heads = in.Size("index_n_heads"),
      .head_size =
          in.Size("index_head_dim", models::kMaxWidth, attention.rope_size),
      .kept = in.Size("index_topk", INT64_MAX),
      .rope = attention.rope});
  if (attention.Width() > models::kMaxWidth) {
    Refuse("'index_n_heads' times 'index_head_dim' passes the limit of {0}",
           models::kMaxWidth);
  }
  if (!interleaved_indexer) indexer.rope = in.ReadRope(attention.rope_size);
  in.NoteUnappliedSwitch(
      "indexer_rope_interleave", interleaved_indexer,
      "the family decides how the indexer's RoPE pairs features");
  // The second is the earlier name.
  in.LayerTypes({"indexed_attention", "deepseek_sparse_attention"},
                [](int64_t) { return "indexed_attention"; });
  return attention;
}

// Of a list with one of two words for each layer: which have the second.
std::vector<bool> ReadLayerChoices(FamilyReader& in, const char* key,
                                   const char* first, const char* second) {
  std::vector<bool> choices;
  for (const JsonField& item :
       in.ForEachLayer(key).value_or(std::vector<JsonField>())) {
    if (item.Text() != first && item.Text() != second)
      item.Reject(Format("not {0} or {1}", first, second));
    choices.push_back(item.Text() == second);
  }
  return choices;
}

// Whether each layer of a GLM-5 reads what the last indexer selected.
std::vector<bool> ReadSharedIndexers(FamilyReader& in) {
  std::vector<bool> shared(in.Layers());
  const char* const key =
      in.Find("indexer_types") ? "indexer_types" : "index_topk_pattern";
  const std::optional<JsonField> given = in.Find(key);
  if (!given) {
    const int64_t period =
        std::max<int64_t>(in["index_topk_freq"].Int(INT64_MIN, INT64_MAX), 1);
    const int64_t offset =
        in["index_skip_topk_offset"].Int(INT32_MIN, INT32_MAX);
    for (int64_t i = 0; i < std::ssize(shared); ++i)
      shared[i] = std::max<int64_t>(i - offset + 1, 0) % period != 0;
  } else if (given->kind() == llvm::json::Value::String) {
    const std::string letters = given->Text();
    if (letters.size() != shared.size() ||
        letters.find_first_not_of("FS") != std::string::npos) {
      given->Reject("not an F or an S for each layer");
    }
    for (size_t i = 0; i < shared.size(); ++i) shared[i] = letters[i] == 'S';
  } else {
    shared = ReadLayerChoices(in, key, "full", "shared");
  }
  if (shared[0]) {
    (given ? *given : in["index_skip_topk_offset"])
        .Reject("but the first layer needs an indexer of its own");
  }
  return shared;
}

// Whether each layer has experts.
std::vector<bool> SparseFrom(FamilyReader& in, int64_t first) {
  std::vector<bool> sparse(in.Layers(), true);
  std::fill_n(sparse.begin(), std::min(first, in.Layers()), false);
  return sparse;
}

std::vector<bool> ReadLeadingDenseLayers(FamilyReader& in) {
  return SparseFrom(in, in.Size("first_k_dense_replace", INT64_MAX, 0));
}

std::vector<bool> ReadMlpLayerTypes(FamilyReader& in,
                                    std::vector<bool> by_default) {
  if (!in.Find("mlp_layer_types")) return by_default;
  return ReadLayerChoices(in, "mlp_layer_types", "dense", "sparse");
}

void NoteUnappliedWord(FamilyReader& in, const char* key, const char* built) {
  const std::optional<JsonField> field = in.root.Find(key);
  if (field && field->Text() != built)
    in.NoteUnapplied(key, Format("the router is that of {0}", built));
}

Experts ReadV2Experts(FamilyReader& in) {
  ExpertKeys keys = kDeepSeekExpertKeys;
  keys.count_alias = "num_experts";
  Experts experts = ReadExperts(in, keys);
  experts.router.normalized = false;
  experts.router.wide = true;
  experts.router.scale = in["routed_scaling_factor"].Real();
  const JsonField method = in["topk_method"];
  if (method.Text() == "group_limited_greedy") {
    ReadExpertGroups(in, 1, experts.router);
  } else if (method.Text() != "greedy") {
    method.Reject("not greedy or group_limited_greedy");
  }
  NoteUnappliedWord(in, "scoring_func", "softmax");
  in.NoteUnappliedSwitch("norm_topk_prob", false,
                         "a token's weights are not made to add up to 1");
  ReadSharedExperts(in, experts);
  return experts;
}

Experts ReadV3Experts(FamilyReader& in,
                      const ExpertKeys& keys = kDeepSeekExpertKeys) {
  Experts experts = ReadCorrectedExperts(in, keys);
  NoteUnappliedWord(in, "scoring_func", "sigmoid");
  NoteUnappliedWord(in, "topk_method", "noaux_tc");
  ReadSharedExperts(in, experts);
  return experts;
}

// In these families num_experts, if given, replaces n_routed_experts.
Experts ReadV32Experts(FamilyReader& in) {
  if (!in.root.Find("num_experts")) return ReadV3Experts(in);
  ExpertKeys keys = kDeepSeekExpertKeys;
  keys.count = "num_experts";
  in.Find("n_routed_experts");
  return ReadV3Experts(in, keys);
}

void AddLatentLayers(FamilyReader& in, const LatentAttention& attention,
                     const Experts& experts, const std::vector<bool>& sparse,
                     bool mlp_bias = false) {
  models::Mlp mlp = in.ReadMlp();
  mlp.biased = mlp_bias;
  for (const bool has_experts : sparse) {
    in.config.layers.push_back(
        {attention, has_experts ? models::FeedForward(experts) : mlp,
         attention.cache(), in.norms});
  }
  if (const auto step = in.root.Find("moe_layer_freq");
      step && step->Int(0, INT64_MAX) != 1) {
    in.NoteUnapplied("moe_layer_freq",
                     "every layer after the dense ones has experts");
  }
}

void ReadDeepSeekV2(FamilyReader& in) {
  const LatentAttention attention = ReadInterleavedAttention(in);
  Experts experts = ReadV2Experts(in);
  const bool mlp_bias = in.Flag("mlp_bias");
  if (experts.shared) experts.shared->biased = mlp_bias;
  AddLatentLayers(in, attention, experts, ReadLeadingDenseLayers(in), mlp_bias);
}

void ReadDeepSeekV3(FamilyReader& in) {
  const LatentAttention attention =
      ReadLatentAttention(in, in.Flag("rope_interleave"));
  const Experts experts = ReadV3Experts(in);
  AddLatentLayers(in, attention, experts, ReadLeadingDenseLayers(in));
}

void ReadGlm4MoeLite(FamilyReader& in) {
  const LatentAttention attention =
      ReadLatentAttention(in, in.Flag("rope_interleave"));
  const Experts experts = ReadV3Experts(in);
  if (const auto dense = in.root.Find("first_k_dense_replace");
      dense && dense->Int(0, INT64_MAX) != 1 && !in.Find("mlp_layer_types")) {
    in.NoteUnapplied("first_k_dense_replace", "only the first layer is dense");
  }
  AddLatentLayers(in, attention, experts,
                  ReadMlpLayerTypes(in, SparseFrom(in, 1)));
}

void AddSparseLayers(FamilyReader& in, bool interleaved_indexer) {
  const LatentAttention attention =
      ReadSparseAttention(in, interleaved_indexer);
  const Experts experts = ReadV32Experts(in);
  in.NoteUnappliedSwitch("mlp_bias", false, "the MLPs have no biases");
  AddLatentLayers(in, attention, experts,
                  ReadMlpLayerTypes(in, ReadLeadingDenseLayers(in)));
}

void ReadDeepSeekV32(FamilyReader& in) {
  AddSparseLayers(in, /*interleaved_indexer=*/false);
}

void ReadGlm5(FamilyReader& in) {
  AddSparseLayers(in, /*interleaved_indexer=*/true);
  const std::vector<bool> shared = ReadSharedIndexers(in);
  int64_t source = 0;
  for (int64_t layer = 0; layer < std::ssize(shared); ++layer) {
    if (!shared[layer]) {
      source = layer;
      continue;
    }
    models::LayerSpec& own = in.config.layers[layer];
    auto& attention = std::get<LatentAttention>(own.mixer);
    attention.indexer.reset();
    attention.source = source;
    own.cache = attention.cache();
  }
}

constexpr const char* kDeepSeekV3Defaults = R"({
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
    "max_position_embeddings": 4096, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
    "routed_scaling_factor": 2.5})";

constexpr Family kLatentFamilies[] = {
    {"DeepSeek V2", "deepseek_v2", "DeepseekV2ForCausalLM", ReadDeepSeekV2, R"({
        "vocab_size": 102400, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 0, "moe_intermediate_size": 1407,
        "n_routed_experts": 64, "n_shared_experts": 2, "topk_method": "greedy",
        "routed_scaling_factor": 1})"},
    {"DeepSeek V3", "deepseek_v3", "DeepseekV3ForCausalLM", ReadDeepSeekV3,
     kDeepSeekV3Defaults},
    {"Kimi K2", "kimi_k2", "DeepseekV3ForCausalLM", ReadDeepSeekV3,
     kDeepSeekV3Defaults},
    {"DeepSeek V3.2", "deepseek_v32", "DeepseekV32ForCausalLM", ReadDeepSeekV32,
     R"({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
        "max_position_embeddings": 163840, "moe_intermediate_size": 2048,
        "n_routed_experts": 256, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "index_topk": 2048, "index_n_heads": 64,
        "index_head_dim": 128})"},
    {"GLM-4 MoE Lite", "glm4_moe_lite", "Glm4MoeLiteForCausalLM",
     ReadGlm4MoeLite, R"({
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_hidden_layers": 47, "num_attention_heads": 20, "q_lora_rank": 768,
        "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
        "v_head_dim": 256, "rope_interleave": true, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752, "moe_intermediate_size": 1536,
        "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1.8})",
     R"({"qk_rope_head_dim": "head_dim"})"},
    {"GLM-5", "glm_moe_dsa", "GlmMoeDsaForCausalLM", ReadGlm5, R"({
        "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
        "num_hidden_layers": 78, "num_attention_heads": 64, "q_lora_rank": 2048,
        "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
        "v_head_dim": 256, "first_k_dense_replace": 3, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752, "moe_intermediate_size": 2048,
        "n_routed_experts": 256, "n_shared_experts": 1, "n_group": 1,
        "topk_group": 1, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "index_topk": 2048, "index_n_heads": 32,
        "index_head_dim": 128, "index_topk_freq": 1,
        "index_skip_topk_offset": 2})"},
};

}  // namespace

std::span<const Family> LatentFamilies() { return kLatentFamilies; }

}  // namespace memplan::hf
