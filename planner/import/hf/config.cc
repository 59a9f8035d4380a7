#include "planner/import/hf/config.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "planner/import/hf/readers.h"
#include "planner/models/families.h"
#include "planner/models/recipe.h"
#include "schema/support/text_limit.h"

namespace memplan::hf {
namespace {

using models::Family;
using models::kFamilies;
using models::WindowRule;

constexpr const char* kExportAdvice =
    "export the model with torch.export.save and plan the .pt2";

// "Llama, Mistral and Qwen2".
std::string FamilyNames() {
  std::vector<std::string> names;
  for (const Family& family : kFamilies) {
    if (!llvm::is_contained(names, family.name))
      names.emplace_back(family.name);
  }
  return llvm::join(names.begin(), names.end() - 1, ", ") + " and " +
         names.back();
}

const Family& IdentifyFamily(const JsonField& root) {
  std::vector<JsonField> architectures;
  if (const auto list = root.Find("architectures")) {
    architectures = list->Items();
  }
  const std::optional<JsonField> type = root.FindSet("model_type");
  if (!type && architectures.empty()) {
    Refuse(
        "it has neither 'model_type' nor 'architectures', so it is not a "
        "model's config.json");
  }
  const JsonField& key = type ? *type : architectures[0];
  const auto* const found = llvm::find_if(kFamilies, [&](const auto& f) {
    return key.Text() == (type ? f.model_type : f.architecture);
  });
  if (found == std::end(kFamilies)) {
    key.Reject(Format("but only {0} are built from a config; {1}",
                      FamilyNames(), kExportAdvice));
  }
  for (const JsonField& architecture : architectures) {
    // Early Llama files have LLaMAForCausalLM.
    const std::string name = architecture.Text();
    if (llvm::none_of(kFamilies, [&](const Family& f) {
          return llvm::StringRef(name).equals_insensitive(f.architecture);
        })) {
      architecture.Reject(Format("but only {0} is built from a config; {1}",
                                 found->architecture, kExportAdvice));
    }
  }
  return *found;
}

void RefuseOtherArithmetic(const JsonField& root) {
  constexpr std::pair<const char*, const char*> kKeys[] = {
      {"num_local_experts", "a mixture of experts"},
      {"num_experts", "a mixture of experts"},
      {"n_routed_experts", "a mixture of experts"},
      {"attention_chunk_size", "chunked attention"},
      {"attn_logit_softcapping", "a cap on attention scores"},
      {"final_logit_softcapping", "a cap on logits"},
      {"per_layer_config", "a model whose layers differ in size"},
      {"is_encoder_decoder", "an encoder"},
      {"add_cross_attention", "cross attention"},
  };
  const auto refuse = [](const JsonField& field, const char* what) {
    field.Reject(
        Format("but {0} is not built from a config; {1}", what, kExportAdvice));
  };
  for (const auto& [key, what] : kKeys) {
    if (const auto field = root.FindSet(key)) refuse(*field, what);
  }
  if (!root.BoolOr("is_causal", true)) {
    refuse(root["is_causal"], "attention in both directions");
  }
}

// What other libraries call the sizes. transformers does not read these.
constexpr std::pair<const char*, const char*> kForeignSizeKeys[] = {
    {"vocab_size", "n_vocab vocabulary_size padded_vocab_size"},
    {"hidden_size", "dim d_model n_embd hidden_dim"},
    {"intermediate_size",
     "ffn_dim ffn_hidden_size d_ff n_inner intermediate_dim"},
    {"num_hidden_layers", "n_layer n_layers num_layers"},
    {"num_attention_heads", "n_head n_heads num_heads"},
    {"num_key_value_heads", "n_kv_heads num_kv_heads n_head_kv kv_heads"},
    {"head_dim", "head_size d_head"},
    {"max_position_embeddings", "n_positions n_ctx"},
};

// For a key that the file lacks.
void RefuseMisspelling(const JsonField& root, llvm::StringRef key) {
  constexpr unsigned kMaxSlips = 2;
  llvm::SmallVector<llvm::StringRef> foreign;
  for (const auto& [size, others] : kForeignSizeKeys) {
    if (key == size) llvm::StringRef(others).split(foreign, ' ');
  }
  for (const std::string& given : root.Keys()) {
    if (key.edit_distance(llvm::StringRef(given).lower(), true, kMaxSlips) <=
            kMaxSlips ||
        llvm::is_contained(foreign, given)) {
      Refuse(
          "it has '{0}' but no '{1}', for which transformers would take a "
          "default; correct the key",
          given, key);
    }
  }
}

// The keys besides sizes that change the model, and that the family reads.
void RefuseMisspeltSettings(const JsonField& root, const Family& family) {
  using enum models::Bias;
  const std::pair<const char*, bool> keys[] = {
      {"tie_word_embeddings", true},
      {"attention_bias",
       family.qkv_bias == kIfConfigured || family.output_bias == kIfConfigured},
      {"mlp_bias", family.mlp_bias == kIfConfigured},
      {"use_sliding_window", family.window == WindowRule::kIfEnabled},
      {"sliding_window", family.window == WindowRule::kDecodeOnly},
      {"layer_types", true},
      {"is_causal", true},
      {"hidden_act", true},
      {"rms_norm_eps", true},
      {"attention_dropout", true},
      {"rope_theta", !root.Has("rope_parameters")},
      {"rope_scaling", !root.Has("rope_parameters")},
      {"rope_parameters", !root.Has("rope_scaling")},
      {"torch_dtype", !root.Has("dtype")},
      {"quantization_config", true},
  };
  for (const auto& [key, read] : keys) {
    if (read && !root.Has(key)) RefuseMisspelling(root, key);
  }
}

// Reads the sizes, and keeps a list of those that fall to a default.
struct SizeReader {
  const JsonField& root;
  std::vector<std::string> defaults;

  int64_t Read(const char* key, int64_t fallback, int64_t most,
               int64_t least = 1) {
    if (root.Has(key) && !root.Find(key)) {
      Refuse("'{0}' is null; give the model's size", key);
    }
    return ReadNullable(key, fallback, 0, most, least);
  }

  // A null is not the default, but `if_null`.
  int64_t ReadNullable(const char* key, int64_t fallback, int64_t if_null,
                       int64_t most, int64_t least = 1) {
    if (root.Has(key)) return root.IntOr(key, if_null, least, most);
    RefuseMisspelling(root, key);
    defaults.push_back(Format("{0} {1}", key, fallback));
    return fallback;
  }
};

void ReadHeadSize(const JsonField& root, const Family& family,
                  SizeReader& sizes, int64_t hidden,
                  models::Attention& attention) {
  const int64_t fallback = family.defaults.head_size;
  int64_t& size = attention.head_size = hidden / attention.heads;
  if (fallback == 0 && !root.Has("head_dim")) {
    RefuseMisspelling(root, "head_dim");
  } else if (family.nullable_head_size) {
    size = sizes.ReadNullable("head_dim", fallback, size, models::kMaxWidth);
  } else {
    size = sizes.Read("head_dim", fallback, models::kMaxWidth);
  }
  if (attention.heads % attention.kv_heads != 0) {
    Refuse(
        "'num_attention_heads' ({0}) is not a multiple of "
        "'num_key_value_heads' ({1})",
        attention.heads, attention.kv_heads);
  }
  if (size == 0 || size % 2 != 0) {
    Refuse(
        "a head has {0} features ('head_dim', or else 'hidden_size' over "
        "'num_attention_heads'), but RoPE needs a positive even number",
        size);
  }
  if (attention.Width() > models::kMaxWidth) {
    Refuse("'num_attention_heads' times 'head_dim' passes the limit of {0}",
           models::kMaxWidth);
  }
}

Function ReadActivation(const JsonField& root) {
  constexpr std::pair<const char*, Function> kNames[] = {
      {"silu", Function::kSilu},
      {"swish", Function::kSilu},
      {"gelu", Function::kGelu},
      {"gelu_python", Function::kGelu},
      {"gelu_new", Function::kGeluTanh},
      {"gelu_fast", Function::kGeluTanh},
      {"gelu_accurate", Function::kGeluTanh},
      {"gelu_pytorch_tanh", Function::kGeluTanh},
      {"gelu_python_tanh", Function::kGeluTanh},
      {"relu", Function::kRelu},
  };
  const std::string name = root.TextOr("hidden_act", "silu");
  for (const auto& [known, function] : kNames) {
    if (name == known) return function;
  }
  root["hidden_act"].Reject(
      Format("not silu, gelu, gelu_pytorch_tanh or relu; {0}", kExportAdvice));
}

std::vector<int64_t> ReadLayerWindows(const JsonField& root, SizeReader& sizes,
                                      WindowRule rule, int64_t layers) {
  std::vector<int64_t> windows(layers);
  const bool optional = rule == WindowRule::kIfEnabled;
  int64_t window = 0;
  if (rule == WindowRule::kDecodeOnly) {
    window = root.IntOr("sliding_window", 0, 1, INT64_MAX);
  } else if (!optional || root.BoolOr("use_sliding_window", false)) {
    window = sizes.ReadNullable("sliding_window", 4096, 0, INT64_MAX);
  }

  window = std::min(window, models::kMaxPositions);
  const std::optional<JsonField> types = root.Find("layer_types");
  if (!types) {
    const int64_t first =
        !optional || window == 0
            ? 0
            : sizes.Read("max_window_layers", 28, INT64_MAX, 0);
    std::fill(windows.begin() + std::min(first, layers), windows.end(), window);
    return windows;
  }
  const std::vector<JsonField> items = types->Items();
  if (items.size() != windows.size()) {
    Refuse("'layer_types' has {0} entries, but 'num_hidden_layers' is {1}",
           items.size(), layers);
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].Text() == "full_attention") continue;
    if (items[i].Text() != "sliding_attention") {
      items[i].Reject(Format("not full_attention or sliding_attention; {0}",
                             kExportAdvice));
    }
    if (window == 0) {
      items[i].Reject(
          "but 'sliding_window' is null or 'use_sliding_window' is false");
    }
    windows[i] = window;
  }
  return windows;
}

std::optional<DType> ReadConfigType(const JsonField& root) {
  std::optional<JsonField> field = root.Find("dtype");
  if (!field) field = root.Find("torch_dtype");
  if (!field || field->Text() == "auto") return std::nullopt;
  const std::optional<DType> dtype = models::FloatTypeNamed(field->Text());
  if (!dtype) field->Reject("not bfloat16, float16, float32 or float64");
  return dtype;
}

std::string ReadWeightsName(const JsonField& root) {
  const std::optional<JsonField> field = root.Find("transformers_weights");
  if (!field) return "";
  std::string name = field->Text();
  if (!IsWithinFolder(name) || !(name.ends_with(".safetensors") ||
                                 name.ends_with(".safetensors.index.json"))) {
    field->Reject("not a safetensors file or index in the model's folder");
  }
  return name;
}

// The sizes, and each layer's mechanisms.
void ReadLayers(const JsonField& root, const Family& family, Config& config) {
  using models::kMaxWidth;
  const auto& defaults = family.defaults;
  SizeReader sizes{root};
  models::Attention attention;
  models::GatedMlp mlp;
  config.vocabulary =
      sizes.Read("vocab_size", defaults.vocabulary, models::kMaxVocabulary);
  config.hidden = sizes.Read("hidden_size", 4096, kMaxWidth);
  mlp.intermediate =
      sizes.Read("intermediate_size", defaults.intermediate, kMaxWidth);
  const int64_t layers =
      sizes.Read("num_hidden_layers", 32, models::kMaxLayers);
  const int64_t heads = attention.heads =
      sizes.Read("num_attention_heads", 32, kMaxWidth);
  config.max_positions = sizes.Read(
      "max_position_embeddings", defaults.max_positions, models::kMaxPositions);
  attention.kv_heads = sizes.ReadNullable(
      "num_key_value_heads", defaults.kv_heads != 0 ? defaults.kv_heads : heads,
      heads, kMaxWidth);
  ReadHeadSize(root, family, sizes, config.hidden, attention);
  config.rope = {attention.head_size, config.max_positions};

  const auto has = [&](models::Bias bias, const char* key) {
    return bias == models::Bias::kIfConfigured ? root.BoolOr(key, false)
                                               : bias == models::Bias::kAlways;
  };
  attention.qkv_bias = has(family.qkv_bias, "attention_bias");
  attention.output_bias = has(family.output_bias, "attention_bias");
  attention.qk_norm = family.qk_norm;
  mlp.activation = ReadActivation(root);
  mlp.biased = has(family.mlp_bias, "mlp_bias");
  bool windows_differ = false;
  for (const int64_t window :
       ReadLayerWindows(root, sizes, family.window, layers)) {
    attention.decode_window = window;
    attention.window = family.window == WindowRule::kDecodeOnly ? 0 : window;
    windows_differ |= attention.window != window;
    config.layers.push_back(
        {attention, mlp,
         models::KeyValueCache{attention.kv_heads, attention.head_size,
                               attention.window}});
  }
  if (!sizes.defaults.empty()) {
    config.notes.push_back(
        "The config lacks sizes, which take transformers' defaults: " +
        llvm::join(sizes.defaults, ", "));
  }
  if (windows_differ) {
    config.notes.push_back(
        Format("As in transformers, a {0}'s sliding_window binds only decoded "
               "tokens; a prompt or a whole sequence sees all its keys",
               family.name));
  }
}

}  // namespace

llvm::Expected<Config> ReadConfig(std::string_view json) try {
  MEMPLAN_RETURN_IF_ERROR(
      RefuseOverMib(json.size(), 16, "a model's config.json"));
  const llvm::json::Value document = ParsePythonJson(json);
  const JsonField root(document);
  const Family& family = IdentifyFamily(root);
  RefuseOtherArithmetic(root);
  RefuseMisspeltSettings(root, family);
  Config config;
  ReadLayers(root, family, config);
  config.norm_epsilon = 1e-6;
  if (const auto epsilon = root.Find("rms_norm_eps")) {
    config.norm_epsilon = epsilon->Truthy() ? epsilon->Positive() : 0;
  }
  config.tied_embeddings = root.BoolOr("tie_word_embeddings", false);
  if (const auto dropout = root.FindSet("attention_dropout")) {
    config.attention_dropout = dropout->Real();
  }
  if (root.FindSet("auto_map")) {
    config.notes.emplace_back(
        "The code that auto_map names is not read: this is the model that "
        "transformers builds without trust_remote_code");
  }
  config.weights_name = ReadWeightsName(root);
  if (const auto padding = root.Find("pad_token_id")) {
    // PyTorch counts a negative one from the end. One past it pads nothing.
    const int64_t id = padding->Int(-config.vocabulary, INT64_MAX);
    if (id < config.vocabulary) {
      config.padding_id = id < 0 ? id + config.vocabulary : id;
    }
  }
  config.dtype = ReadConfigType(root);
  ReadRope(root, config.rope);
  // The second is compressed-tensors' earlier key.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (const auto field = root.FindSet(key)) {
      ReadQuantization(*field, config);
      return config;
    }
  }
  if (const auto mlx = root.FindSet("quantization")) {
    mlx->Reject("which memplan cannot size; remove it and give --weight-dtype");
  }
  return config;
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf
