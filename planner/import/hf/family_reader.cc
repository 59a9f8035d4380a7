#include "planner/import/hf/family_reader.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringExtras.h"

namespace memplan::hf {
namespace {

constexpr const char* kLlamaDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4})";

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

llvm::json::Value DefaultsOf(const Family& family) {
  llvm::json::Value all = llvm::cantFail(llvm::json::parse(kLlamaDefaults));
  llvm::json::Value own = llvm::cantFail(llvm::json::parse(family.defaults));
  for (auto& entry : *own.getAsObject())
    (*all.getAsObject())[entry.first] = std::move(entry.second);
  return all;
}

}  // namespace

FamilyReader::FamilyReader(const JsonField& file, const Family& family,
                           Config& result)
    : root(file),
      config(result),
      family_(family),
      defaults_(DefaultsOf(family)),
      aliases_(llvm::cantFail(llvm::json::parse(family.aliases))) {
  config.vocabulary = Size("vocab_size", models::kMaxVocabulary);
  config.hidden = Size("hidden_size");
  config.max_positions = Size("max_position_embeddings", models::kMaxPositions);
  const std::optional<JsonField> epsilon = Find("rms_norm_eps");
  config.norm.epsilon = epsilon ? RealOrZero("rms_norm_eps")
                                : JsonField(defaults_)["rms_norm_eps"].Real();
  config.tied_embeddings = Flag("tie_word_embeddings");
  LacksInTraining("attention_dropout", "dropout");
  // Its neighbours' names, such as bos_token_id, are no slips.
  const JsonField holder =
      root.Has("pad_token_id") ? root : JsonField(defaults_);
  if (const auto padding = holder.Find("pad_token_id")) {
    // PyTorch counts a negative one from the end. One past it pads nothing.
    const int64_t id = padding->Int(-config.vocabulary, INT64_MAX);
    if (id < config.vocabulary)
      config.padding_id = id < 0 ? id + config.vocabulary : id;
  }
}

std::string FamilyReader::NameOf(const char* key) const {
  return root.Has(key) ? key : JsonField(aliases_).TextOr(key, key);
}

void FamilyReader::RefuseMisspelling(llvm::StringRef key) const {
  const unsigned slips = key.size() < 8 ? 1 : 2;
  llvm::SmallVector<llvm::StringRef> foreign;
  for (const auto& [size, others] : kForeignSizeKeys) {
    if (key == size) llvm::StringRef(others).split(foreign, ' ');
  }
  for (const std::string& given : root.Keys()) {
    if (WasRead(given) || JsonField(defaults_).Has(given)) continue;
    if (key.edit_distance(llvm::StringRef(given).lower(), true, slips) <=
            slips ||
        llvm::is_contained(foreign, given)) {
      Refuse(
          "it has '{0}' but no '{1}', for which transformers would take a "
          "default; correct the key",
          given, key);
    }
  }
}

std::optional<JsonField> FamilyReader::Find(const char* key) {
  const std::string name = NameOf(key);
  const bool is_new = read_.insert(name).second;
  if (root.Has(name)) return root.Find(name);
  if (is_new) RefuseMisspelling(name);
  return Default(key);
}

JsonField FamilyReader::operator[](const char* key) {
  if (const auto field = Find(key)) return *field;
  if (!root.Has(NameOf(key))) Refuse("it lacks '{0}'", NameOf(key));
  Refuse("'{0}' is null; give the model's size", NameOf(key));
}

bool FamilyReader::Flag(const char* key) {
  const std::optional<JsonField> field = Find(key);
  return field && field->Bool();
}

double FamilyReader::RealOrZero(const char* key) {
  const std::optional<JsonField> field = Find(key);
  return field && field->Truthy() ? field->Positive() : 0;
}

int64_t FamilyReader::Size(const char* key, int64_t most, int64_t least) {
  return SizeOr(key, (*this)[key].Int(least, most), most, least);
}

int64_t FamilyReader::SizeOr(const char* key, int64_t if_null, int64_t most,
                             int64_t least) {
  const std::optional<JsonField> field = Find(key);
  const int64_t size = field ? field->Int(least, most) : if_null;
  const std::string entry = Format("{0} {1}", NameOf(key), size);
  if (!root.Has(NameOf(key)) && !llvm::is_contained(defaulted_, entry))
    defaulted_.push_back(entry);
  return size;
}

int64_t FamilyReader::Layers() {
  return Size("num_hidden_layers", models::kMaxLayers);
}

std::optional<std::vector<JsonField>> FamilyReader::ForEachLayer(
    const char* key) {
  const std::optional<JsonField> list = Find(key);
  if (!list) return std::nullopt;
  std::vector<JsonField> items = list->Items();
  if (std::ssize(items) != Layers()) {
    Refuse("'{0}' has {1} entries, but '{2}' is {3}", list->path(),
           items.size(), NameOf("num_hidden_layers"), Layers());
  }
  return items;
}

std::vector<std::string> FamilyReader::LayerTypes(
    llvm::ArrayRef<const char*> known,
    llvm::function_ref<const char*(int64_t)> by_default) {
  const auto given = ForEachLayer("layer_types");
  std::vector<std::string> types(Layers());
  for (int64_t i = 0; i < std::ssize(types); ++i) {
    types[i] = given ? (*given)[i].Text() : by_default(i);
    if (given && !llvm::is_contained(known, types[i])) {
      (*given)[i].Reject(Format("not {0:$[ or ]}; {1}",
                                llvm::make_range(known.begin(), known.end()),
                                kExportAdvice));
    }
  }
  return types;
}

void FamilyReader::LacksInTraining(const char* key, const char* what) {
  const std::optional<JsonField> field = Find(key);
  if (!field || !field->Truthy() || !config.untrainable.empty()) return;
  const bool is_switch = field->kind() == llvm::json::Value::Boolean;
  config.untrainable = Format(
      "'{0}' is {1}, but --mode train has no {2}; set it to {3}, or export the "
      "step as a .pt2",
      NameOf(key), is_switch ? "true" : Format("{0}", field->Real()), what,
      is_switch ? "false" : "0");
}

void FamilyReader::NoteUnapplied(const char* key, const std::string& instead) {
  config.notes.push_back(Format("As in transformers, '{0}' is not applied{1}",
                                key, instead.empty() ? "" : ": " + instead));
}

void FamilyReader::NoteUnappliedSwitch(const char* key, bool acts_as,
                                       const std::string& instead) {
  const std::optional<JsonField> field = root.Find(key);
  if (field && field->Truthy() != acts_as) NoteUnapplied(key, instead);
}

models::Activation FamilyReader::ReadActivation(const char* key) {
  constexpr std::pair<const char*, models::Activation> kNames[] = {
      {"silu", {Function::kSilu}},
      {"swish", {Function::kSilu}},
      {"gelu", {Function::kGelu}},
      {"gelu_python", {Function::kGelu}},
      {"gelu_new", {Function::kGeluTanh}},
      {"gelu_fast", {Function::kGeluTanh}},
      {"gelu_accurate", {Function::kGeluTanh}},
      {"gelu_pytorch_tanh", {Function::kGeluTanh}},
      {"gelu_python_tanh", {Function::kGeluTanh}},
      {"quick_gelu", {.function = Function::kSilu, .sharpness = 1.702}},
      {"relu", {Function::kRelu}},
      {"relu2", {.function = Function::kRelu, .squared = true}},
  };
  const JsonField field = Find(key).value_or(JsonField(defaults_)[key]);
  for (const auto& [name, activation] : kNames) {
    if (field.Text() == name) return activation;
  }
  field.Reject(Format("not silu, gelu, gelu_pytorch_tanh, relu or relu2; {0}",
                      kExportAdvice));
}

models::Mlp FamilyReader::ReadMlp(const char* activation_key) {
  return {Size("intermediate_size"), ReadActivation(activation_key)};
}

void CheckHeads(const models::Attention& attention) {
  if (attention.heads % attention.kv_heads != 0) {
    Refuse(
        "'num_attention_heads' ({0}) is not a multiple of "
        "'num_key_value_heads' ({1})",
        attention.heads, attention.kv_heads);
  }
  if (attention.head_size == 0) {
    Refuse(
        "a head has 0 features ('head_dim', or else 'hidden_size' over "
        "'num_attention_heads')");
  }
  if (attention.heads * attention.head_size > models::kMaxWidth) {
    Refuse("'num_attention_heads' times 'head_dim' passes the limit of {0}",
           models::kMaxWidth);
  }
}

models::Attention FamilyReader::ReadHeads(bool nullable_head_size) {
  models::Attention attention{.heads = Size("num_attention_heads"),
                              .rope = std::nullopt};
  attention.kv_heads = SizeOr("num_key_value_heads", attention.heads);
  const bool has_size =
      Find("head_dim") || (root.Has("head_dim") && !nullable_head_size);
  attention.head_size =
      has_size ? Size("head_dim") : config.hidden / attention.heads;
  CheckHeads(attention);
  return attention;
}

models::Attention FamilyReader::ReadAttention(const RopeRule& rule,
                                              bool nullable_head_size) {
  models::Attention attention = ReadHeads(nullable_head_size);
  attention.rope = ReadRope(attention.head_size, rule);
  return attention;
}

models::Attention FamilyReader::Biased(models::Attention attention) {
  attention.qkv_bias = attention.output_bias = Flag("attention_bias");
  return attention;
}

int64_t FamilyReader::ReadWindow(const char* key) {
  return Find(key) ? std::min(Size(key, INT64_MAX), models::kMaxPositions) : 0;
}

std::vector<models::Attention> FamilyReader::Windowed(
    const models::Attention& attention, int64_t window,
    llvm::function_ref<bool(int64_t)> slides_by_default) {
  const auto by_default = [&](int64_t layer) {
    return window != 0 && slides_by_default(layer) ? "sliding_attention"
                                                   : "full_attention";
  };
  std::vector<models::Attention> all;
  for (const std::string& type :
       LayerTypes({"full_attention", "sliding_attention"}, by_default)) {
    models::Attention& own = all.emplace_back(attention);
    if (type == "full_attention") continue;
    if (window == 0) {
      root["layer_types"].Items()[all.size() - 1].Reject(
          "but 'sliding_window' is null or 'use_sliding_window' is false");
    }
    own.window = own.decode_window = window;
  }
  return all;
}

std::vector<models::Attention> FamilyReader::Windowed(
    const models::Attention& attention, WindowRule rule) {
  const bool optional = rule == WindowRule::kIfEnabled;
  const bool slides =
      (!optional || Flag("use_sliding_window")) && Find("sliding_window");
  const int64_t first = optional && slides && !Find("layer_types")
                            ? Size("max_window_layers", INT64_MAX, 0)
                            : 0;
  std::vector<models::Attention> all =
      Windowed(attention, slides ? ReadWindow() : 0,
               [first](int64_t layer) { return layer >= first; });
  if (rule != WindowRule::kDecodeOnly ||
      std::ranges::none_of(all, &models::Attention::window)) {
    return all;
  }
  for (models::Attention& own : all) own.window = 0;
  config.notes.push_back(
      Format("As in transformers, a {0}'s sliding_window binds only decoded "
             "tokens; a prompt or a whole sequence sees all its keys",
             family_.name));
  return all;
}

void FamilyReader::AddLayer(const models::Attention& attention,
                            models::FeedForward feed_forward) {
  models::Cache cache;
  if (!attention.source) {
    cache = models::KeyValueCache{attention.kv_heads, attention.head_size,
                                  attention.window};
  }
  config.layers.push_back({attention, std::move(feed_forward), cache, norms});
}

void FamilyReader::AddLayers(const std::vector<models::Attention>& mixers,
                             const models::FeedForward& feed_forward) {
  for (const models::Attention& attention : mixers)
    AddLayer(attention, feed_forward);
}

void FamilyReader::Finish() {
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers",
                          "mtp_num_hidden_layers", "use_mtp"}) {
    if (!root.FindSet(key)) continue;
    config.notes.push_back(Format("{0}, despite '{1}'", kPredictionNote, key));
    break;
  }
  if (defaulted_.empty()) return;
  config.notes.insert(
      config.notes.begin(),
      "The config lacks sizes, which take transformers' defaults: " +
          llvm::join(defaulted_, ", "));
}

}  // namespace memplan::hf
