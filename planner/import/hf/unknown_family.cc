// Why a config of no known family is refused, and what to do instead.

#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/hf/family_reader.h"

namespace memplan::hf {
namespace {

// What a config shows by one of `signs`. A sign is a key that is set, or
// KEY=TEXT for one that is that text or lists it.
struct Evidence {
  const char* what;
  const char* signs;
};

constexpr Evidence kLackedMechanisms[] = {
    {"an encoder",
     "is_encoder_decoder encoder_layers num_encoder_layers text_encoder "
     "is_encoder type_vocab_size"},
    {"cross attention",
     "add_cross_attention cross_attention_layers cross_attn_k "
     "model_type=trocr"},
    {"Mamba-1's selective scan",
     "mamba_dt_rank model_type=mamba model_type=falcon_mamba"},
    {"attention and Mamba side by side",
     "ssm_in_multiplier ssm_out_multiplier"},
    {"attention shared among layers",
     "num_mem_blocks layers_block_type=hybrid"},
    {"lightning attention", "linear_attn_alpha_factor attn_type_list"},
    {"Kimi delta attention",
     "linear_attn_config linear_num_heads kda_lower_bound"},
    {"gated short convolutions", "conv_L_cache layer_types=conv"},
    {"RG-LRU recurrences", "lru_width"},
    {"RWKV's recurrence", "rescale_every"},
    {"xLSTM's recurrence", "chunkwise_kernel"},
    {"compressed attention",
     "compress_rates compress_ratios index_compression indexer_compress_ratio "
     "cca_time0"},
    {"block-sparse or hashed attention",
     "index_block_size attention_type=block_sparse attn_layers=lsh"},
    {"differential attention", "lambda_std_dev"},
    {"dynamic attention masks", "keep_window_size"},
    {"attention in both directions over a prefix",
     "prefix_lm model_type=paligemma"},
    {"ALiBi", "alibi use_alibi model_type=bloom model_type=mpt"},
    {"relative position biases",
     "relative_attention_num_buckets position_bias_num_buckets rel_extent "
     "model_type=xlnet"},
    {"sinusoidal positions", "model_type=ctrl model_type=xglm"},
    {"parallel residuals",
     "use_parallel_residual parallel_attn model_type=gptj model_type=codegen "
     "model_type=phi model_type=cohere model_type=cohere2 "
     "model_type=cohere2_moe"},
    {"hyper-connections", "hc_mult hc_count"},
    {"AltUp's several residual streams", "altup_num_inputs"},
    {"layers that run several times",
     "n_recurrent_loops loop_num_passes H_cycles"},
    {"n-gram embeddings",
     "ngram_vocab_size_base encoder_hash_byte_group_vocab"},
    {"several codebooks", "num_codebooks"},
    {"experts that compute nothing", "zero_expert_num"},
    {"experts for attention", "model_type=jetmoe"},
    {"the sparse mixer router", "model_type=phimoe"},
    {"clipped queries, keys and values", "clip_qkv model_type=dbrx"},
    {"the xIELU activation", "hidden_act=xielu"},
    {"ternary weights", "model_type=bitnet"},
};

// Of the families that differ most, the first whose keys a config has.
constexpr Evidence kNearestFamilies[] = {
    {"deepseek_v3", "kv_lora_rank"},
    {"qwen3_next", "linear_num_value_heads"},
    {"nemotron_h", "ssm_state_size mamba_d_state state_size"},
    {"glm4_moe", "n_routed_experts"},
    {"qwen3_moe", "num_experts moe_num_experts"},
    {"mixtral", "num_local_experts"},
    {"gemma4_text", "global_head_dim attention_k_eq_v use_double_wide_mlp"},
    {"gemma2", "query_pre_attn_scalar"},
    {"gpt2", "n_embd"},
    {"llama", "num_key_value_heads rms_norm_eps"},
};

bool HasText(const JsonField& field, llvm::StringRef text) {
  if (field.kind() == llvm::json::Value::Array) {
    return llvm::any_of(field.Items(), [text](const JsonField& item) {
      return item.kind() == llvm::json::Value::String && item.Text() == text;
    });
  }
  return field.kind() == llvm::json::Value::String && field.Text() == text;
}

// The key of the first sign that the config has; empty if it has none.
llvm::StringRef FindSign(const JsonField& root, const Evidence& evidence) {
  for (const llvm::StringRef sign : llvm::split(evidence.signs, ' ')) {
    const auto [key, text] = sign.split('=');
    const std::optional<JsonField> field = root.FindSet(key);
    if (field && (text.empty() || HasText(*field, text))) return key;
  }
  return "";
}

// Empty if there is none.
std::string NearestFamily(const JsonField& root) {
  const std::string type =
      llvm::StringRef(root.TextOr("model_type", "")).lower();
  const std::optional<JsonField> classes = root.Find("architectures");
  for (const Family& family : AllFamilies()) {
    if (type == family.model_type ||
        (classes && HasText(*classes, family.architecture))) {
      return family.model_type;
    }
  }
  for (const Evidence& family : kNearestFamilies) {
    if (!FindSign(root, family).empty()) return family.what;
  }
  return "";
}

[[noreturn]] void RefuseFamily(const JsonField& root, const std::string& reason,
                               const std::string& more_advice) {
  const std::string rest = Format("is not built from a config{0}; {1}{2}",
                                  reason, kExportAdvice, more_advice);
  if (const auto type = root.FindSet("model_type"))
    type->Reject("which " + rest);
  if (const auto classes = root.FindSet("architectures"))
    classes->Items()[0].Reject("which " + rest);
  Refuse("it {0}", rest);
}

}  // namespace

void RefuseLackedMechanisms(const JsonField& root) {
  std::vector<std::string> lacked;
  for (const Evidence& mechanism : kLackedMechanisms) {
    const llvm::StringRef key = FindSign(root, mechanism);
    if (key.empty()) continue;
    lacked.push_back(key == "model_type"
                         ? mechanism.what
                         : Format("{0} ('{1}')", mechanism.what, key));
  }
  if (!lacked.empty())
    RefuseFamily(root, ": memplan lacks " + llvm::join(lacked, " and "), "");
}

void RefuseUnknownFamily(const JsonField& root) {
  RefuseLackedMechanisms(root);
  const std::string nearest = NearestFamily(root);
  RefuseFamily(
      root, "",
      nearest.empty()
          ? ""
          : Format(". Its keys are most like those of '{0}': if its layers are "
                   "too, size a copy with that 'model_type' and no "
                   "'architectures'",
                   nearest));
}

}  // namespace memplan::hf
