// The generations of Gemma.
#include <cmath>
#include <map>
#include <optional>

#include "planner/import/hf/experts_config.h"
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

using models::Attention;

// What they all have. The attention lacks its RoPE and its window.
Attention ReadGemmaFrame(FamilyReader& in) {
  if (const auto both = in.Find("use_bidirectional_attention");
      both && both->Truthy() &&
      (both->kind() != llvm::json::Value::String || both->Text() != "vision")) {
    both->Reject(Format(
        "but attention in both directions is not built from a config; {0}",
        kExportAdvice));
  }
  in.config.embedding_multiplier =
      std::sqrt(static_cast<double>(in.config.hidden));
  return in.Biased(in.ReadHeads());
}

// The same from Gemma 2 on, in which every `period`-th layer sees all keys.
std::vector<Attention> ReadGemmaMixers(FamilyReader& in, int64_t period) {
  in.config.logits_cap = in.RealOrZero("final_logit_softcapping");
  in.norms = {{"input_layernorm", "post_attention_layernorm"},
              {"pre_feedforward_layernorm", "post_feedforward_layernorm"}};
  const Attention attention = ReadGemmaFrame(in);
  return in.Windowed(attention, in.ReadWindow(), [period](int64_t layer) {
    return (layer + 1) % period != 0;
  });
}

double ReadQueryScale(FamilyReader& in) {
  return 1 / std::sqrt(in["query_pre_attn_scalar"].Positive());
}

void ReadGemma2(FamilyReader& in) {
  in.config.norm.offset = true;
  std::vector<Attention> mixers = ReadGemmaMixers(in, 2);
  const size_t rope = in.ReadRope(mixers[0].head_size);
  for (Attention& attention : mixers) {
    attention.rope = rope;
    attention.scale = ReadQueryScale(in);
    attention.soft_cap = in.RealOrZero("attn_logit_softcapping");
  }
  in.AddLayers(mixers, in.ReadMlp("hidden_activation"));
}

void ReadGemma3(FamilyReader& in) {
  in.config.norm.offset = true;
  // With layer_types, transformers saves the pattern under a private name.
  const int64_t period = in.root.Find("layer_types")
                             ? 1
                             : in["sliding_window_pattern"].Int(1, INT64_MAX);
  std::vector<Attention> mixers = ReadGemmaMixers(in, period);
  in.ReadRopeByLayerType(mixers, "rope_local_base_freq");
  for (Attention& attention : mixers) {
    attention.qk_norm = models::QkNorm::kEachHead;
    attention.scale = ReadQueryScale(in);
  }
  if (in.RealOrZero("attn_logit_softcapping") != 0)
    in.NoteUnapplied("attn_logit_softcapping");
  in.AddLayers(mixers, in.ReadMlp("hidden_activation"));
}

// Gemma 4's full layers have heads of their own.
void ReadHeadsByLayer(FamilyReader& in, std::vector<Attention>& mixers) {
  if (!in.root.Has("per_layer_config")) {
    for (Attention& attention : mixers) {
      if (attention.window != 0) continue;
      attention.head_size = in.Size("global_head_dim");
      if (attention.values_from_keys && in.Find("num_global_key_value_heads"))
        attention.kv_heads = in.Size("num_global_key_value_heads");
    }
  } else if (const auto by_layer = in.Find("per_layer_config")) {
    for (const std::string& number : by_layer->Keys()) {
      const JsonField own = (*by_layer)[number];
      size_t layer = 0;
      if (llvm::StringRef(number).getAsInteger(10, layer) ||
          layer >= mixers.size()) {
        own.Reject("but the model has no such layer");
      }
      for (const std::string& key : own.Keys()) {
        if (key != "head_dim" && key != "num_key_value_heads")
          own[key].Reject("but only the heads may differ by layer");
        (key == "head_dim" ? mixers[layer].head_size : mixers[layer].kv_heads) =
            own[key].Int(1, models::kMaxWidth);
      }
    }
  }
  for (const Attention& attention : mixers) CheckHeads(attention);
}

// Each of the last layers reads the keys and values of the last layer of its
// type that has its own.
void ReadSharedKeys(FamilyReader& in, std::vector<Attention>& mixers) {
  const std::optional<JsonField> shared = in.Find("num_kv_shared_layers");
  if (!shared) return;
  const int64_t first = in.Layers() - shared->Int(0, in.Layers());
  std::map<int64_t, int64_t> last_by_window;
  for (int64_t layer = 0; layer < std::ssize(mixers); ++layer) {
    Attention& own = mixers[layer];
    if (layer < first) {
      last_by_window[own.window] = layer;
      continue;
    }
    const auto last = last_by_window.find(own.window);
    if (last == last_by_window.end() ||
        mixers[last->second].kv_heads != own.kv_heads) {
      shared->Reject(
          Format("but no layer before those has keys like layer {0}'s", layer));
    }
    own.source = last->second;
  }
}

// They lack their shared expert, which is the layer's MLP.
std::optional<models::Experts> ReadGemmaExperts(FamilyReader& in) {
  // Without the switch their number means nothing.
  in.Find("num_experts");
  if (!in.Flag("enable_moe_block")) return std::nullopt;
  models::Experts experts =
      ReadExperts(in, {.count = "num_experts",
                       .count_alias = nullptr,
                       .chosen = "top_k_experts",
                       .width = "moe_intermediate_size",
                       .activation = "hidden_activation"});
  experts.own_norms = experts.router.learns_scales = true;
  in.norms.feed_forward.before = nullptr;
  SavedForm& saved = in.config.saved;
  saved.Move("mlp.experts", "experts");
  saved.Rename("mlp.shared_experts", "mlp");
  saved.Rename("mlp.gate", "router.proj");
  saved.Rename("router.proj.scale", "router.scale");
  saved.Rename("router.proj.per_expert_scale", "router.per_expert_scale");
  return experts;
}

void ReadGemma4(FamilyReader& in) {
  std::vector<Attention> mixers = ReadGemmaMixers(in, 6);
  // transformers makes the last layer a full one.
  mixers.back().window = mixers.back().decode_window = 0;
  for (Attention& attention : mixers) {
    attention.qk_norm = models::QkNorm::kEachHead;
    attention.scale = 1;
    attention.value_norm = true;
    attention.values_from_keys =
        attention.window == 0 && in.Flag("attention_k_eq_v");
  }
  ReadHeadsByLayer(in, mixers);
  ReadSharedKeys(in, mixers);
  in.ReadRopeByLayerType(mixers, "rope_local_base_freq");
  const models::Mlp mlp = in.ReadMlp("hidden_activation");
  std::optional<models::Experts> experts = ReadGemmaExperts(in);
  for (const Attention& attention : mixers) {
    models::Mlp own = mlp;
    if (attention.source && in.Flag("use_double_wide_mlp"))
      own.intermediate *= 2;
    if (experts) experts->shared = own;
    in.AddLayer(attention, experts ? models::FeedForward(*experts) : own);
  }
  in.config.layer_scalars = true;
  if (const int64_t width = in.SizeOr("hidden_size_per_layer_input", 0,
                                      models::kMaxWidth / in.Layers(), 0)) {
    in.config.layer_inputs = {
        in.Size("vocab_size_per_layer_input", models::kMaxVocabulary), width,
        mlp.activation};
  }
}

constexpr Family kGemmaFamilies[] = {
    {"Gemma 2", "gemma2", "Gemma2ForCausalLM", ReadGemma2, R"({
        "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "head_dim": 256,
        "num_key_value_heads": 4, "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "pad_token_id": 0, "sliding_window": 4096, "query_pre_attn_scalar": 256,
        "final_logit_softcapping": 30, "attn_logit_softcapping": 50})"},
    {"Gemma 3", "gemma3_text", "Gemma3ForCausalLM", ReadGemma3, R"({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "head_dim": 256,
        "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "pad_token_id": 0, "sliding_window": 4096, "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6, "_sliding_window_pattern": 6,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4})"},
    {"Gemma 4", "gemma4_text", "Gemma4ForCausalLM", ReadGemma4, R"({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "head_dim": 256,
        "num_key_value_heads": 4, "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "pad_token_id": 0, "sliding_window": 512, "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256, "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6,
                               "partial_rotary_factor": 0.25}}})"},
};

}  // namespace

std::span<const Family> GemmaFamilies() { return kGemmaFamilies; }

}  // namespace memplan::hf
