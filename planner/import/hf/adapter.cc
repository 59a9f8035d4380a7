// A PEFT adapter beside a model's weights.

#include <cmath>
#include <memory>
#include <regex>
#include <set>
#include <utility>

#include "planner/import/hf/readers.h"

namespace memplan::hf {
namespace {

constexpr const char* kMergeAdvice =
    "but only plain LoRA on linear layers is applied; merge the adapter with "
    "PEFT's merge_and_unload() and save the model to a folder of its own";

// Those that are read below, that the saved tensors already show, or that only
// matter in training. PEFT has ever more, so any other must be unset.
constexpr const char* kPlainLoraKeys[] = {"auto_mapping",
                                          "base_model_name_or_path",
                                          "bias",
                                          "eva_config",
                                          "exclude_modules",
                                          "fan_in_fan_out",
                                          "inference_mode",
                                          "init_lora_weights",
                                          "layers_pattern",
                                          "layers_to_transform",
                                          "lora_alpha",
                                          "lora_dropout",
                                          "megatron_core",
                                          "peft_type",
                                          "peft_version",
                                          "qalora_group_size",
                                          "r",
                                          "revision",
                                          "target_modules",
                                          "task_type",
                                          "use_rslora"};

void RefuseOtherAdapters(const JsonField& root) {
  if (root["peft_type"].Text() != "LORA")
    root["peft_type"].Reject(kMergeAdvice);
  if (root.TextOr("bias", "none") != "none") root["bias"].Reject(kMergeAdvice);
  // PiSSA and its like change the model's own weights when they are loaded.
  const std::optional<JsonField> start = root.Find("init_lora_weights");
  if (start && start->kind() == llvm::json::Value::String &&
      start->Text() != "gaussian" && start->Text() != "eva" &&
      start->Text() != "orthogonal") {
    start->Reject(kMergeAdvice);
  }
  for (const std::string& key : root.Keys()) {
    if (root.FindSet(key) && !llvm::is_contained(kPlainLoraKeys, key)) {
      root[key].Reject(kMergeAdvice);
    }
  }
}

// Whether a list of names, or a pattern, chooses the module.
bool Chooses(const JsonField& field, llvm::StringRef module) {
  if (field.kind() == llvm::json::Value::Array) {
    return llvm::any_of(field.Items(), [&](const JsonField& item) {
      return ("." + module.str()).ends_with("." + item.Text());
    });
  }
  if (field.Text() == "all-linear") return ShortName(module) != "lm_head";
  // The standard library matches recursively.
  constexpr size_t kLongestPattern = 4096;
  try {
    if (field.Text().size() <= kLongestPattern) {
      return std::regex_match(module.begin(), module.end(),
                              std::regex(field.Text()));
    }
  } catch (const std::regex_error&) {
    // Refused below.
  }
  field.Reject("a pattern that memplan cannot read; list the modules' names");
}

// PEFT loads factors only for the modules that the adapter's config chooses.
void RefuseUnchosen(const JsonField& root, llvm::StringRef module) {
  const auto refuse = [&](const char* key) {
    Refuse("'{0}' leaves out '{1}', for which {2} has factors", key, module,
           kAdapterWeights);
  };
  const std::optional<JsonField> targets = root.Find("target_modules");
  if (targets && !Chooses(*targets, module)) refuse("target_modules");
  const std::optional<JsonField> excluded = root.FindSet("exclude_modules");
  if (excluded && Chooses(*excluded, module)) refuse("exclude_modules");
  const std::optional<JsonField> layers = root.Find("layers_to_transform");
  if (!layers) return;
  const std::vector<JsonField> items =
      layers->kind() == llvm::json::Value::Array ? layers->Items()
                                                 : std::vector{*layers};
  const auto is_its_layer = [&](const JsonField& item) {
    return module.contains(Format(".{0}.", item.Int(0, models::kMaxLayers)));
  };
  if (!items.empty() && llvm::none_of(items, is_its_layer))
    refuse("layers_to_transform");
}

// The module's factors, if the adapter has either. Adds their names to `taken`.
std::optional<Adapter::Factors> TakeFactors(const SavedPlace& place,
                                            const Adapter& adapter,
                                            std::set<std::string>& taken) {
  const Adapter::Factors factors = {
      adapter.file->Find(place.Module(0) + ".lora_A.weight"),
      adapter.file->Find(place.Module(0) + ".lora_B.weight"), place};
  if (factors.a == nullptr && factors.b == nullptr) return std::nullopt;
  if (factors.a == nullptr || factors.b == nullptr) {
    Refuse("{0} has '{1}' without its other factor", kAdapterWeights,
           (factors.a != nullptr ? factors.a : factors.b)->name);
  }
  for (const auto& [x, shape] :
       {std::pair(factors.a, Dims{adapter.rank, place.columns}),
        std::pair(factors.b, Dims{place.saved_rows(), adapter.rank})}) {
    if (x->shape != shape) {
      Refuse("{0}: tensor '{1}' is {2}, but 'r' and the config imply {3}",
             std::string(x->path), x->name, FormatShape(x->shape),
             FormatShape(shape));
    }
    taken.insert(adapter.file->FindFloats(x->name).name);
  }
  return factors;
}

void FindFactors(const Config& config, Adapter& adapter) {
  if (adapter.file->Tensors().empty()) {
    Refuse("{0} has no {1} beside it, and pickled adapters are not read",
           kAdapterConfig, kAdapterWeights);
  }
  const Shapes shapes = ParameterShapes(config);
  std::set<std::string> taken;
  for (const auto& [name, shape] : shapes) {
    if (shape.size() != 2 || !models::IsMatrix(name, shape)) continue;
    for (const SavedPlace& place : config.saved.PlacesOf(name, shape, shapes)) {
      const auto factors = TakeFactors(place, adapter, taken);
      if (!factors) continue;
      adapter.factors[name] = *factors;
      break;
    }
  }
  for (const auto& [name, x] : adapter.file->Tensors()) {
    if (!taken.contains(x.name) && !IsOfTower(name)) {
      Refuse("{0} has tensor '{1}', {2}", std::string(x.path), x.name,
             kMergeAdvice);
    }
  }
}

}  // namespace

std::optional<Adapter> ReadAdapter(const std::string& folder,
                                   const Config& config) {
  Adapter adapter;
  const auto read = [&](const JsonField& root) {
    RefuseOtherAdapters(root);
    adapter.rank = root.IntOr("r", 8, 1, models::kMaxWidth);
    if (const auto dropout = root.Find("lora_dropout"))
      adapter.dropout = dropout->Real();
    const auto rank = static_cast<double>(adapter.rank);
    const std::optional<JsonField> alpha = root.Find("lora_alpha");
    adapter.scale = (alpha ? alpha->Real() : 8) /
                    (root.BoolOr("use_rslora", false) ? std::sqrt(rank) : rank);
  };
  if (!ReadSideFile(folder, kAdapterConfig, read)) return std::nullopt;
  adapter.file = std::make_shared<Checkpoint>(folder, kAdapterWeights);
  FindFactors(config, adapter);
  ReadSideFile(folder, kAdapterConfig, [&](const JsonField& root) {
    for (const auto& [matrix, factors] : adapter.factors) {
      llvm::StringRef module = factors.a->name;
      module.consume_front("base_model.model.");
      module.consume_back(".lora_A.weight");
      RefuseUnchosen(root, module);
    }
  });
  return adapter;
}

}  // namespace memplan::hf
