// A PEFT adapter beside a model's weights.

#include <cmath>
#include <memory>
#include <regex>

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
  if (field.Text() == "all-linear") return module != "lm_head";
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
    return module.contains(
        Format(".layers.{0}.", item.Int(0, models::kMaxLayers)));
  };
  if (!items.empty() && llvm::none_of(items, is_its_layer))
    refuse("layers_to_transform");
}

void FindFactors(const Config& config, Adapter& adapter) {
  const std::map<std::string, Dims> shapes = ParameterShapes(config);
  const SavedTensors headers = adapter.file->Tensors();
  if (headers.empty()) {
    Refuse("{0} has no {1} beside it, and pickled adapters are not read",
           kAdapterConfig, kAdapterWeights);
  }
  for (const auto& [name, header] : headers) {
    llvm::StringRef module = name;
    module.consume_front("base_model.model.");
    const bool is_a = module.consume_back(".lora_A.weight");
    const bool is_factor = is_a || module.consume_back(".lora_B.weight");
    const auto matrix = shapes.find(module.str() + ".weight");
    if (!is_factor || matrix == shapes.end() || matrix->second.size() != 2) {
      Refuse("{0} has tensor '{1}', {2}", header.path, name, kMergeAdvice);
    }
    const Dims shape = is_a ? Dims{adapter.rank, matrix->second[1]}
                            : Dims{matrix->second[0], adapter.rank};
    if (header.shape != shape) {
      Refuse("{0}: tensor '{1}' is {2}, but 'r' and the config imply {3}",
             header.path, name, FormatShape(header.shape), FormatShape(shape));
    }
    Adapter::Factors& factors = adapter.factors[matrix->first];
    (is_a ? factors.a : factors.b) = name;
  }
  for (const auto& [matrix, factors] : adapter.factors) {
    if (factors.a.empty() || factors.b.empty()) {
      Refuse("{0} has '{1}' without its other factor", kAdapterWeights,
             factors.a + factors.b);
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
    const auto rank = static_cast<double>(adapter.rank);
    const std::optional<JsonField> alpha = root.Find("lora_alpha");
    adapter.scale = (alpha ? alpha->Real() : 8) /
                    (root.BoolOr("use_rslora", false) ? std::sqrt(rank) : rank);
  };
  if (!ReadSideFile(folder, kAdapterConfig, read)) return std::nullopt;
  if (config.quantization) {
    Refuse(
        "the adapter of {0} cannot be merged into {1} weights; plan a copy of "
        "the config under another name, and --reserve the adapter's size",
        kAdapterConfig, config.quantization->method);
  }
  adapter.file = std::make_shared<Checkpoint>(folder, kAdapterWeights);
  FindFactors(config, adapter);
  ReadSideFile(folder, kAdapterConfig, [&](const JsonField& root) {
    for (const auto& [matrix, factors] : adapter.factors) {
      RefuseUnchosen(root, llvm::StringRef(matrix).rsplit('.').first);
    }
  });
  return adapter;
}

}  // namespace memplan::hf
