#include "planner/import/hf/towers.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"
#include "planner/import/hf/family_reader.h"
#include "planner/import/hf/tower_shapes.h"

namespace memplan::hf {
namespace {

// Whose tie_word_embeddings counts: the whole model's, or its text_config's.
enum class Tying : uint8_t { kOuter, kOuterTrueByDefault, kInner, kEither };

struct Wrapper {
  const char* model_type;
  const char* text_type;
  double (*count)(const TowerSizes&);
  Tying tying;
  // Whether text_config's own model_type may name another family.
  bool takes_any_decoder = false;
  // What stands in for a missing text_config. Without it, older configs have
  // the decoder's keys beside the others.
  const char* absent_text = "{}";
};

constexpr Wrapper kWrappers[] = {
    {"qwen2_vl", "qwen2_vl_text", CountQwen2VlTower, Tying::kEither, false,
     nullptr},
    {"qwen2_5_vl", "qwen2_5_vl_text", CountQwen25VlTower, Tying::kEither, false,
     nullptr},
    {"qwen3_vl", "qwen3_vl_text", CountQwen3VlTower, Tying::kOuter},
    {"qwen3_vl_moe", "qwen3_vl_moe_text", CountQwen3VlTower, Tying::kOuter},
    {"qwen3_5", "qwen3_5_text", CountQwen35Tower, Tying::kOuter},
    {"qwen3_5_moe", "qwen3_5_moe_text", CountQwen35Tower, Tying::kOuter},
    {"glm4v", "glm4v_text", CountGlm4vTower, Tying::kEither},
    {"glm4v_moe", "glm4v_moe_text", CountGlm4vTower, Tying::kEither},
    {"gemma3", "gemma3_text", CountGemma3Tower, Tying::kOuterTrueByDefault},
    {"gemma4", "gemma4_text", CountGemma4Towers, Tying::kOuterTrueByDefault},
    {"llama4", "llama4_text", CountLlama4Tower, Tying::kInner},
    {"kimi_k25", "deepseek_v3", CountKimiTower, Tying::kOuterTrueByDefault,
     true},
    {"llava", "llama", CountLlavaTower, Tying::kEither, true},
    {"mistral3", "mistral", CountMistral3Tower, Tying::kOuterTrueByDefault,
     true,
     R"({"vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768,
         "num_hidden_layers": 40, "head_dim": 128, "rms_norm_eps": 1e-5,
         "rope_theta": 1e9, "sliding_window": null})"},
};

// No more than a decoder's largest matrix may have.
constexpr double kMaxTowerValues = 0x1p44;

constexpr const char* kTied = "tie_word_embeddings";

const Wrapper* FindWrapper(const JsonField& root) {
  const std::string type = root.TextOr("model_type", "");
  const auto* const found = llvm::find_if(
      kWrappers, [&](const Wrapper& row) { return type == row.model_type; });
  return found == std::end(kWrappers) ? nullptr : found;
}

void RefuseOtherHeads(const JsonField& root) {
  const std::optional<JsonField> list = root.Find("architectures");
  if (!list) return;
  for (const JsonField& item : list->Items()) {
    if (!item.Text().ends_with("ForConditionalGeneration") &&
        !item.Text().ends_with("ForCausalLM")) {
      item.Reject(Format(
          "but only a model that generates text is built from a config; {0}",
          kExportAdvice));
    }
  }
}

llvm::json::Object TextKeys(const llvm::json::Value& document,
                            const Wrapper* wrapper) {
  const JsonField root(document);
  const llvm::json::Object& outer = *document.getAsObject();
  if (const auto given = root.Find("text_config")) {
    if (given->kind() != llvm::json::Value::Object)
      given->Reject("not an object");
    return *outer.getObject("text_config");
  }
  if (wrapper->absent_text != nullptr && !root.Has("num_hidden_layers")) {
    return *llvm::cantFail(llvm::json::parse(wrapper->absent_text))
                .getAsObject();
  }
  llvm::json::Object flat = outer;
  flat.erase("model_type");
  return flat;
}

void ResolveOuterTying(const JsonField& root, Tying rule,
                       llvm::json::Object& text,
                       std::vector<std::string>& notes) {
  const bool by_default =
      rule == Tying::kOuterTrueByDefault && !root.Has(kTied);
  const bool tied = root.BoolOr(kTied, by_default);
  if (rule == Tying::kInner || (rule == Tying::kEither && !tied)) return;
  const auto inner = text.getBoolean(kTied);
  if (by_default && !(inner && *inner)) {
    notes.emplace_back(
        "The config has no tie_word_embeddings of its own, so as in "
        "transformers lm_head is the embedding, unless the checkpoint has "
        "another");
  }
  text[kTied] = tied;
}

// A token of text has one position for all three axes of multimodal RoPE, which
// is then the plain one.
void FlattenMultimodalRope(llvm::json::Object& text) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    llvm::json::Object* const rope = text.getObject(key);
    if (rope == nullptr) continue;
    for (const char* type_key : {"rope_type", "type"}) {
      const auto type = rope->getString(type_key);
      if (type && *type == "mrope") (*rope)[type_key] = "default";
    }
  }
}

}  // namespace

std::optional<llvm::json::Value> UnwrapDecoder(
    const llvm::json::Value& document, std::vector<std::string>& notes) {
  const JsonField root(document);
  const Wrapper* const wrapper = FindWrapper(root);
  if (wrapper == nullptr && !root.FindSet("text_config")) return std::nullopt;
  RefuseOtherHeads(root);
  llvm::json::Object text = TextKeys(document, wrapper);
  text.erase("architectures");
  if (wrapper == nullptr) {
    RefuseLackedMechanisms(root);
    if (!root["text_config"].FindSet("model_type"))
      root["text_config"].Reject("without the 'model_type' of its decoder");
    notes.emplace_back(
        "memplan does not know this multimodal model, and takes its decoder to "
        "be as text_config describes it");
  } else if (!wrapper->takes_any_decoder || !text.getString("model_type")) {
    text["model_type"] = wrapper->text_type;
  }
  const Tying unknown = root.Has(kTied) ? Tying::kOuter : Tying::kInner;
  ResolveOuterTying(root, wrapper != nullptr ? wrapper->tying : unknown, text,
                    notes);
  FlattenMultimodalRope(text);
  // The whole model's win, and torch_dtype is dtype's older name.
  if (root.FindSet("torch_dtype")) text.erase("dtype");
  for (const char* key :
       {"dtype", "torch_dtype", "quantization_config", "compression_config",
        "quantization", "auto_map", "transformers_weights"}) {
    if (root.FindSet(key)) text[key] = *document.getAsObject()->get(key);
  }
  return llvm::json::Value(std::move(text));
}

void ReadWrapper(const JsonField& root, Config& config) {
  const Wrapper* const wrapper = FindWrapper(root);
  const std::string type = root.TextOr("model_type", "");
  config.decoder_module = "model.language_model";
  if (type == "llama4") {
    config.decoder_module = "language_model.model";
    config.head_module = "language_model.lm_head";
  }
  // Only Gemma 4's head does more than multiply by its matrix.
  if (wrapper != nullptr && type != "gemma4" &&
      (config.logits_cap != 0 || config.logits_multiplier != 1)) {
    config.logits_cap = 0;
    config.logits_multiplier = 1;
    config.notes.emplace_back(
        "As in transformers, this model applies neither its decoder's "
        "final_logit_softcapping nor its logits_scaling");
  }
  models::Towers& towers = config.towers.emplace();
  try {
    if (wrapper == nullptr && !root.Find("model_type"))
      Refuse("it has a 'text_config', but no 'model_type' to tell its towers");
    if (wrapper == nullptr)
      root["model_type"].Reject("a model whose towers memplan cannot count");
    const double values =
        wrapper->count({root, static_cast<double>(config.hidden)});
    if (values > kMaxTowerValues)
      Refuse("'vision_config' or 'audio_config' gives more than 2^44 weights");
    towers.values = static_cast<int64_t>(values);
    towers.by_default =
        !root.Find("vision_config") && !root.Find("audio_config");
  } catch (const Refusal& refusal) {
    towers.uncounted = refusal.what();
  }
}

void MeasureTowers(const SavedTensors& tensors, bool has_unread,
                   Config& config) {
  // An unknown tower may have tensors under any name.
  if (!config.towers || (has_unread && !config.towers->uncounted.empty()))
    return;
  double values = 0;
  double bytes = 0;
  bool is_packed = false;
  for (const auto& [name, tensor] : tensors) {
    // Early releases saved the positions' numbers.
    if (!IsOfTower(name) || tensor.type == "I64") continue;
    if (tensor.type.empty()) return;
    const std::optional<DType> dtype = tensor.float_type();
    const auto size = static_cast<double>(tensor.data.size());
    is_packed |= !dtype;
    bytes += size;
    if (dtype) values += size / static_cast<double>(ElementBytes(*dtype));
  }
  if (bytes == 0) return;
  if (bytes > kMaxTowerValues) Refuse("its towers have more than 2^44 bytes");
  if (is_packed) {
    config.towers->packed_bytes = static_cast<int64_t>(bytes);
  } else {
    config.towers = {.values = static_cast<int64_t>(values)};
  }
}

}  // namespace memplan::hf
