// Transformers whose layers each have attention and one MLP.
#include <cmath>

#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

using models::Attention;
using models::Mlp;
using models::QkNorm;

Mlp LlamaMlp(FamilyReader& in) {
  Mlp mlp = in.ReadMlp();
  mlp.biased = in.Flag("mlp_bias");
  return mlp;
}

void FuseGateAndUp(FamilyReader& in) {
  in.config.saved.Fuse("mlp.gate_up_proj", {"mlp.gate_proj", "mlp.up_proj"});
}

void FuseQkv(FamilyReader& in, const char* whole) {
  in.config.saved.Fuse(
      whole, {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"});
}

void ReadLlama(FamilyReader& in) {
  const Mlp mlp = LlamaMlp(in);
  in.AddLayers(
      in.Windowed(in.Biased(in.ReadAttention()), WindowRule::kDecodeOnly), mlp);
}

void ReadMistral(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  in.AddLayers(in.Windowed(in.ReadAttention(), WindowRule::kAlways), mlp);
}

void ReadQwen2(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  Attention attention = in.ReadAttention({}, /*nullable_head_size=*/false);
  attention.qkv_bias = true;
  in.AddLayers(in.Windowed(attention, WindowRule::kIfEnabled), mlp);
}

void AddQwen3Layers(FamilyReader& in, WindowRule rule) {
  const Mlp mlp = in.ReadMlp();
  Attention attention =
      in.Biased(in.ReadAttention({}, /*nullable_head_size=*/false));
  attention.qk_norm = QkNorm::kEachHead;
  in.AddLayers(in.Windowed(attention, rule), mlp);
}

void ReadQwen3(FamilyReader& in) { AddQwen3Layers(in, WindowRule::kIfEnabled); }

void ReadQwen3Vl(FamilyReader& in) {
  AddQwen3Layers(in, WindowRule::kDecodeOnly);
}

void ReadPhi3(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  const Attention attention =
      in.ReadAttention({.partial = true, .early_longrope = true});
  in.AddLayers(in.Windowed(attention, WindowRule::kAlways), mlp);
  in.config.refills_long_rows = true;
  in.LacksInTraining("resid_pdrop", "dropout");
  FuseQkv(in, "self_attn.qkv_proj");
  FuseGateAndUp(in);
}

void ReadGranite(FamilyReader& in) {
  const Mlp mlp = LlamaMlp(in);
  Attention attention = in.Biased(in.ReadAttention());
  attention.scale = ReadGraniteMultipliers(in);
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), mlp);
}

// All but its RoPE and windows.
Attention ReadOlmoAttention(FamilyReader& in) {
  in.norms = {.mixer = {.after = "post_attention_layernorm"},
              .feed_forward = {.after = "post_feedforward_layernorm"}};
  Attention attention = in.Biased(in.ReadHeads());
  attention.qk_norm = QkNorm::kAllHeads;
  return attention;
}

void ReadOlmo2(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  Attention attention = ReadOlmoAttention(in);
  attention.rope = in.ReadRope(attention.head_size);
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), mlp);
}

void ReadOlmo3(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  std::vector<Attention> mixers =
      in.Windowed(ReadOlmoAttention(in), in.ReadWindow(),
                  [](int64_t layer) { return layer % 4 != 3; });
  // transformers gives rope_theta to the full layers alone.
  in.ReadRopeByLayerType(mixers, nullptr);
  in.AddLayers(mixers, mlp);
}

void ReadSmolLm3(FamilyReader& in) {
  const Mlp mlp = LlamaMlp(in);
  const std::vector<bool> turns = in.ReadRopeLayers();
  const bool slides = in.Flag("use_sliding_window");
  std::vector<Attention> mixers =
      in.Windowed(in.Biased(in.ReadAttention()), in.ReadWindow(),
                  [&](int64_t layer) { return slides && !turns[layer]; });
  for (size_t layer = 0; layer < mixers.size(); ++layer) {
    if (!turns[layer]) mixers[layer].rope.reset();
  }
  in.AddLayers(mixers, mlp);
}

void ReadGlm(FamilyReader& in) {
  const Mlp mlp = in.ReadMlp();
  Attention attention =
      in.ReadAttention({.partial = true, .interleaved = true});
  attention.qkv_bias = in.Flag("attention_bias");
  in.AddLayers(in.Windowed(attention, WindowRule::kDecodeOnly), mlp);
  FuseGateAndUp(in);
}

void ReadGlm4(FamilyReader& in) {
  in.norms.mixer.after = "post_self_attn_layernorm";
  in.norms.feed_forward.after = "post_mlp_layernorm";
  ReadGlm(in);
}

void ReadGpt2(FamilyReader& in) {
  Config& config = in.config;
  config.norm.centered = config.learned_positions = true;
  config.padding_id.reset();
  const Mlp mlp{.intermediate =
                    in.Find("n_inner") ? in.Size("n_inner") : 4 * config.hidden,
                .activation = in.ReadActivation(),
                .biased = true,
                .gated = false};
  const int64_t heads = in.Size("num_attention_heads");
  if (config.hidden % heads != 0) {
    Refuse("'n_embd' ({0}) is not a multiple of 'n_head' ({1})", config.hidden,
           heads);
  }
  Attention attention{.heads = heads,
                      .kv_heads = heads,
                      .head_size = config.hidden / heads,
                      .qkv_bias = true,
                      .output_bias = true,
                      .rope = std::nullopt};
  const double scale =
      in.Flag("scale_attn_weights")
          ? 1 / std::sqrt(static_cast<double>(attention.head_size))
          : 1;
  const bool by_depth = in.Flag("scale_attn_by_inverse_layer_idx");
  for (int64_t layer = 0; layer < in.Layers(); ++layer) {
    attention.scale = by_depth ? scale / static_cast<double>(layer + 1) : scale;
    in.AddLayer(attention, mlp);
  }
  for (const char* key : {"resid_pdrop", "embd_pdrop"})
    in.LacksInTraining(key, "dropout");
  FuseQkv(in, "self_attn.c_attn");
  constexpr std::pair<const char*, const char*> kSavedNames[] = {
      {"model.layers", "transformer.h"},
      {"model.embed_tokens", "transformer.wte"},
      {"model.embed_positions", "transformer.wpe"},
      {"model.norm", "transformer.ln_f"},
      {"input_layernorm", "ln_1"},
      {"post_attention_layernorm", "ln_2"},
      {"self_attn", "attn"},
      {"o_proj", "c_proj"},
      {"up_proj", "c_fc"},
      {"down_proj", "c_proj"}};
  for (const auto& [own, saved] : kSavedNames) config.saved.Rename(own, saved);
  for (const char* module : {"c_attn", "c_proj", "c_fc"})
    config.saved.Transpose(module);
}

constexpr const char* kMistralDefaults = R"({
    "intermediate_size": 14336, "num_key_value_heads": 8,
    "max_position_embeddings": 131072, "sliding_window": 4096})";

constexpr const char* kQwen2VlDefaults = R"({
    "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
    "num_hidden_layers": 80, "num_attention_heads": 64, "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8, "max_position_embeddings": 32768,
    "rope_theta": 1e6, "sliding_window": 4096, "max_window_layers": 80})";

constexpr const char* kGlmDefaults = R"({
    "vocab_size": 151552, "intermediate_size": 13696, "num_hidden_layers": 40,
    "num_key_value_heads": 2, "head_dim": 128, "attention_bias": true,
    "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5, "pad_token_id": 151329})";

constexpr Family kDenseFamilies[] = {
    {"Llama", "llama", "LlamaForCausalLM", ReadLlama},
    {"Mistral", "mistral", "MistralForCausalLM", ReadMistral, kMistralDefaults},
    // What transformers saves a Mistral with layer_types as.
    {"Mistral", "ministral", "MinistralForCausalLM", ReadMistral,
     kMistralDefaults},
    {"Qwen2", "qwen2", "Qwen2ForCausalLM", ReadQwen2, R"({
        "vocab_size": 151936, "intermediate_size": 22016,
        "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28})"},
    {"Qwen3", "qwen3", "Qwen3ForCausalLM", ReadQwen3, R"({
        "vocab_size": 151936, "intermediate_size": 22016, "head_dim": 128,
        "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28})"},
    {"Qwen2", "qwen2_vl_text", "Qwen2VLForConditionalGeneration", ReadQwen2,
     kQwen2VlDefaults},
    {"Qwen2", "qwen2_5_vl_text", "Qwen2_5_VLForConditionalGeneration",
     ReadQwen2, kQwen2VlDefaults},
    {"Qwen3", "qwen3_vl_text", "Qwen3VLForConditionalGeneration", ReadQwen3Vl,
     R"({
        "vocab_size": 151936, "intermediate_size": 22016, "head_dim": 128,
        "num_key_value_heads": 32, "max_position_embeddings": 128000,
        "rope_theta": 5e5})"},
    {"Phi-3", "phi3", "Phi3ForCausalLM", ReadPhi3, R"({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096, "pad_token_id": 32000})"},
    {"Granite", "granite", "GraniteForCausalLM", ReadGranite},
    {"OLMo 2", "olmo2", "Olmo2ForCausalLM", ReadOlmo2,
     R"({"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1})"},
    {"OLMo 3", "olmo3", "Olmo3ForCausalLM", ReadOlmo3, R"({
        "vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1,
        "sliding_window": 4096, "rope_theta": 5e5})"},
    {"SmolLM3", "smollm3", "SmolLM3ForCausalLM", ReadSmolLm3, R"({
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6,
        "max_position_embeddings": 32768, "tie_word_embeddings": true,
        "no_rope_layer_interval": 4, "pad_token_id": 128004})"},
    {"GLM-4", "glm", "GlmForCausalLM", ReadGlm, kGlmDefaults},
    {"GLM-4", "glm4", "Glm4ForCausalLM", ReadGlm4, kGlmDefaults},
    {"GLM-4", "glm4v_text", "Glm4vForConditionalGeneration", ReadGlm4, R"({
        "vocab_size": 151552, "intermediate_size": 13696,
        "num_hidden_layers": 40, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "attention_bias": true, "max_position_embeddings": 32768})"},
    {"GPT-2", "gpt2", "GPT2LMHeadModel", ReadGpt2, R"({
        "vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 1024,
        "hidden_act": "gelu_new", "rms_norm_eps": 1e-5,
        "tie_word_embeddings": true, "scale_attn_weights": true,
        "attention_dropout": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1})",
     R"({
        "hidden_size": "n_embd", "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head", "attention_dropout": "attn_pdrop",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon"})"},
};

}  // namespace

double ReadGraniteMultipliers(FamilyReader& in) {
  const auto read = [&](const char* key) {
    const std::optional<JsonField> field = in.Find(key);
    return field ? field->Positive() : 1;
  };
  in.config.embedding_multiplier = read("embedding_multiplier");
  in.config.residual_multiplier = read("residual_multiplier");
  in.config.logits_multiplier = 1 / read("logits_scaling");
  return read("attention_multiplier");
}

std::span<const Family> DenseFamilies() { return kDenseFamilies; }

}  // namespace memplan::hf
