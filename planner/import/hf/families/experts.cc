// Transformers with mixtures of experts.
#include <string>
#include <vector>

#include "planner/import/hf/experts_config.h"
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

using models::Attention;
using models::Experts;
using models::QkNorm;

// For a family that has one mask for all layers, whatever layer_types says.
std::vector<Attention> WindowedAlike(FamilyReader& in, Attention attention,
                                     int64_t window) {
  attention.window = attention.decode_window = window;
  std::vector<Attention> all(in.Layers(), attention);
  return all;
}

void AddEachLayer(FamilyReader& in, const std::vector<Attention>& mixers,
                  const std::vector<models::FeedForward>& blocks) {
  for (size_t layer = 0; layer < mixers.size(); ++layer)
    in.AddLayer(mixers[layer], blocks[layer]);
}

Experts ReadMixtralExperts(FamilyReader& in) {
  ReadBalancingLoss(in);
  in.LacksInTraining("router_jitter_noise", "noise for routers");
  in.config.saved.Rename("mlp", "block_sparse_moe");
  return ReadExperts(in);
}

void ReadMixtral(FamilyReader& in) {
  const Experts experts = ReadMixtralExperts(in);
  const Attention attention = in.ReadAttention();
  in.AddLayers(WindowedAlike(in, attention, in.ReadWindow()), experts);
}

Experts ReadQwen3Experts(FamilyReader& in) {
  Experts experts = ReadQwenExperts(in);
  experts.router.normalized = in.Flag("norm_topk_prob");
  return experts;
}

Experts ReadQwen2Experts(FamilyReader& in) {
  Experts experts = ReadQwen3Experts(in);
  ReadQwenSharedExpert(in, experts);
  return experts;
}

void ReadQwen2Moe(FamilyReader& in) {
  Attention attention = in.ReadAttention();
  attention.qkv_bias = in.Flag("qkv_bias");
  const std::vector<Attention> mixers = in.Windowed(
      attention, in.Flag("use_sliding_window") ? in.ReadWindow() : 0,
      [&](int64_t layer) {
        return layer % 2 == 0 &&
               layer < in.Size("max_window_layers", INT64_MAX, 0);
      });
  AddEachLayer(in, mixers, ReadQwenBlocks(in, ReadQwen2Experts));
}

Attention ReadQwen3Attention(FamilyReader& in) {
  Attention attention = in.Biased(in.ReadAttention());
  attention.qk_norm = QkNorm::kEachHead;
  return attention;
}

void ReadQwen3Moe(FamilyReader& in) {
  const int64_t window = in.Flag("use_sliding_window") ? in.ReadWindow() : 0;
  const std::vector<Attention> mixers =
      WindowedAlike(in, ReadQwen3Attention(in), window);
  AddEachLayer(in, mixers, ReadQwenBlocks(in, ReadQwen3Experts));
}

// For text, the three axes of its RoPE have the same positions.
void ReadQwen3VlMoe(FamilyReader& in) {
  const std::vector<Attention> mixers =
      in.Windowed(ReadQwen3Attention(in), WindowRule::kDecodeOnly);
  AddEachLayer(in, mixers, ReadQwenBlocks(in, ReadQwenExperts));
}

void ReadGptOss(FamilyReader& in) {
  ReadBalancingLoss(in);
  Experts experts = ReadExperts(in, {.activation = nullptr});
  experts.router.biased = experts.expert.biased = true;
  experts.expert.activation = {.sharpness = in["swiglu_alpha"].Real(),
                               .limit = in["swiglu_limit"].Positive(),
                               .up_offset = 1};
  Attention attention = in.Biased(in.ReadAttention());
  attention.sinks = true;
  in.AddLayers(in.Windowed(attention, in.ReadWindow(),
                           [](int64_t layer) { return layer % 2 == 0; }),
               experts);
  SavedForm& saved = in.config.saved;
  // The rows of the gate and of up alternate.
  saved.Fuse("experts.gate_up_proj", {"experts.gate_proj", "experts.up_proj"},
             experts.expert.intermediate);
  saved.Rename("mlp.gate", "mlp.router");
  saved.Transpose("experts");
}

void ReadGlm4Moe(FamilyReader& in) {
  Experts experts = ReadCorrectedExperts(in);
  ReadSharedExperts(in, experts);
  Attention attention = in.ReadAttention({.partial = true});
  attention.qkv_bias = in.Flag("attention_bias");
  if (in.Flag("use_qk_norm")) attention.qk_norm = QkNorm::kEachHead;
  int64_t dense = in.Size("first_k_dense_replace", INT64_MAX, 0);
  for (const Attention& own : in.Windowed(attention, WindowRule::kDecodeOnly))
    in.AddLayer(own, dense-- > 0 ? models::FeedForward(in.ReadMlp()) : experts);
}

void ReadGlm4vMoe(FamilyReader& in) {
  ReadBalancingLoss(in);
  ReadGlm4Moe(in);
}

// rotary_dim counts only where nothing gives a partial_rotary_factor.
int64_t ReadMiniMaxRotaryFeatures(FamilyReader& in, int64_t head_size) {
  constexpr const char* kShare = "partial_rotary_factor";
  std::optional<JsonField> keys = in.root.FindSet("rope_scaling");
  if (!keys) keys = in.root.FindSet("rope_parameters");
  const std::optional<JsonField> features = in.Find("rotary_dim");
  return !features || in.root.Has(kShare) || (keys && keys->Find(kShare))
             ? head_size
             : features->Int(1, head_size);
}

void ReadMiniMaxM2(FamilyReader& in) {
  Experts experts = ReadMixtralExperts(in);
  experts.router.scoring = models::Scoring::kSigmoid;
  experts.router.corrected = true;
  in.config.saved.Rename("gate.e_score_correction_bias",
                         "e_score_correction_bias");
  Attention attention = in.ReadHeads();
  attention.qk_norm = QkNorm::kAllHeads;
  attention.rope = in.ReadRope(
      ReadMiniMaxRotaryFeatures(in, attention.head_size), {.partial = true});
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), experts);
}

std::vector<Attention> ReadLlama4Mixers(FamilyReader& in) {
  const std::vector<bool> turns = in.ReadRopeLayers();
  const int64_t chunk = in.ReadWindow("attention_chunk_size");
  const std::vector<std::string> types =
      in.LayerTypes({"full_attention", "chunked_attention"}, [&](int64_t i) {
        return turns[i] && chunk != 0 ? "chunked_attention" : "full_attention";
      });
  // Early files have a number here.
  const std::optional<JsonField> tuned = in.Find("attn_temperature_tuning");
  std::vector<Attention> mixers(
      types.size(), in.Biased(in.ReadAttention({.interleaved = true})));
  for (size_t layer = 0; layer < mixers.size(); ++layer) {
    Attention& own = mixers[layer];
    own.chunked = types[layer] == "chunked_attention";
    if (own.chunked && chunk == 0)
      Refuse("'layer_types' has chunks, but 'attention_chunk_size' is null");
    if (own.chunked) own.window = own.decode_window = chunk;
    if (turns[layer]) {
      if (in.Flag("use_qk_norm")) own.qk_norm = QkNorm::kUnweighted;
      continue;
    }
    own.rope.reset();
    if (tuned && tuned->Truthy())
      own.growth = {in["attn_scale"].Real(), in["floor_scale"].Positive()};
  }
  return mixers;
}

void ReadLlama4(FamilyReader& in) {
  Experts experts = ReadExperts(in, {.count_alias = nullptr});
  experts.router.scoring = models::Scoring::kSigmoid;
  experts.router.normalized = false;
  experts.weights_input = true;
  experts.shared = experts.expert;
  std::vector<bool> sparse = ReadLayerNumbers(in, "moe_layers");
  if (!in.Find("moe_layers")) {
    const int64_t step = in["interleave_moe_layer_step"].Int(1, INT64_MAX);
    for (int64_t layer = 0; layer < std::ssize(sparse); ++layer)
      sparse[layer] = (layer + 1) % step == 0;
  }
  std::vector<models::FeedForward> blocks(sparse.size(), experts);
  for (size_t layer = 0; layer < sparse.size(); ++layer) {
    if (sparse[layer]) continue;
    blocks[layer] = models::Mlp{in.Size("intermediate_size_mlp"),
                                experts.expert.activation};
  }
  AddEachLayer(in, ReadLlama4Mixers(in), blocks);
  SavedForm& saved = in.config.saved;
  saved.Rename("mlp", "feed_forward");
  saved.Rename("gate", "router");
  saved.Rename("shared_experts", "shared_expert");
  saved.Transpose("experts");
}

void AddGraniteLayers(FamilyReader& in, int64_t shared_width) {
  ReadBalancingLoss(in);
  Experts experts = ReadExperts(in, {.count_alias = nullptr});
  if (shared_width != 0)
    experts.shared = {shared_width, experts.expert.activation};
  Attention attention = in.Biased(in.ReadAttention());
  attention.scale = ReadGraniteMultipliers(in);
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), experts);
  DescribeGraniteBlocks(in.config.saved, "mlp.shared_experts");
}

void ReadGraniteMoe(FamilyReader& in) { AddGraniteLayers(in, 0); }

void ReadGraniteMoeShared(FamilyReader& in) {
  AddGraniteLayers(in,
                   in.Size("shared_intermediate_size", models::kMaxWidth, 0));
}

void ReadOlmoe(FamilyReader& in) {
  if (const auto clip = in.Find("clip_qkv")) {
    clip->Reject(
        Format("but a limit on queries, keys and values is not built "
               "from a config; {0}",
               kExportAdvice));
  }
  ReadBalancingLoss(in);
  Experts experts = ReadExperts(
      in, {.count = "num_experts", .count_alias = "num_local_experts"});
  experts.router.normalized = in.Flag("norm_topk_prob");
  Attention attention = in.Biased(in.ReadAttention());
  attention.qk_norm = QkNorm::kAllHeads;
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), experts);
}

constexpr const char* kGraniteMoeDefaults = R"({
    "num_local_experts": 8, "num_experts_per_tok": 2,
    "shared_intermediate_size": 0})";

constexpr Family kExpertFamilies[] = {
    {"Mixtral", "mixtral", "MixtralForCausalLM", ReadMixtral, R"({
        "intermediate_size": 14336, "num_key_value_heads": 8, "rope_theta": 1e6,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "num_local_experts": 8, "num_experts_per_tok": 2})"},
    {"Qwen2 MoE", "qwen2_moe", "Qwen2MoeForCausalLM", ReadQwen2Moe, R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "qkv_bias": true,
        "num_key_value_heads": 16, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1})"},
    {"Qwen3 MoE", "qwen3_moe", "Qwen3MoeForCausalLM", ReadQwen3Moe, R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_key_value_heads": 4, "num_experts": 128,
        "max_position_embeddings": 32768, "sliding_window": 4096,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "decoder_sparse_step": 1})"},
    {"Qwen3 MoE", "qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration",
     ReadQwen3VlMoe, R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "rope_theta": 5e5,
        "num_key_value_heads": 16, "max_position_embeddings": 128000,
        "tie_word_embeddings": true, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1})"},
    {"gpt-oss", "gpt_oss", "GptOssForCausalLM", ReadGptOss, R"({
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "head_dim": 64,
        "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
        "num_local_experts": 128, "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 1.5e5,
        "rope_parameters": {"rope_type": "yarn", "factor": 32,
            "truncate": false, "original_max_position_embeddings": 4096}})"},
    {"GLM-4 MoE", "glm4_moe", "Glm4MoeForCausalLM", ReadGlm4Moe, R"({
        "vocab_size": 151552, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96,
        "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1,
        "topk_group": 1, "moe_intermediate_size": 1408, "n_shared_experts": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1,
        "first_k_dense_replace": 1})"},
    {"GLM-4 MoE", "glm4v_moe_text", "Glm4vMoeForConditionalGeneration",
     ReadGlm4vMoe, R"({
        "vocab_size": 151424, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96,
        "num_key_value_heads": 8, "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1,
        "topk_group": 1, "moe_intermediate_size": 1408, "n_shared_experts": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1,
        "first_k_dense_replace": 1, "attention_bias": true})"},
    {"MiniMax M2", "minimax_m2", "MiniMaxM2ForCausalLM", ReadMiniMaxM2, R"({
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "head_dim": 128,
        "num_key_value_heads": 8, "max_position_embeddings": 196608,
        "rope_theta": 5e6, "num_local_experts": 256,
        "num_experts_per_tok": 8})"},
    {"Llama 4", "llama4_text", "Llama4ForCausalLM", ReadLlama4, R"({
        "vocab_size": 202048, "hidden_size": 5120, "intermediate_size": 8192,
        "intermediate_size_mlp": 16384, "num_hidden_layers": 48,
        "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "no_rope_layer_interval": 4, "use_qk_norm": true,
        "attention_chunk_size": 8192, "attn_temperature_tuning": true,
        "attn_scale": 0.1, "floor_scale": 8192, "num_local_experts": 16,
        "num_experts_per_tok": 1, "interleave_moe_layer_step": 1})"},
    {"Granite MoE", "granitemoe", "GraniteMoeForCausalLM", ReadGraniteMoe,
     kGraniteMoeDefaults},
    {"Granite MoE", "granitemoeshared", "GraniteMoeSharedForCausalLM",
     ReadGraniteMoeShared, kGraniteMoeDefaults},
    {"OLMoE", "olmoe", "OlmoeForCausalLM", ReadOlmoe, R"({
        "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 16, "pad_token_id": 1,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "num_experts": 64, "num_experts_per_tok": 8})"},
};

}  // namespace

std::span<const Family> ExpertFamilies() { return kExpertFamilies; }

}  // namespace memplan::hf
