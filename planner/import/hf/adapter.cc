// A PEFT adapter beside a model's weights.

#include <cmath>
#include <map>
#include <memory>
#include <regex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "planner/import/hf/bare_parameters.h"
#include "planner/import/hf/readers.h"
#include "planner/models/linear.h"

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

// Only for the families whose routers and experts PEFT adapts by their names.
constexpr const char* kBareKeys[] = {"alpha_pattern", "rank_pattern",
                                     "target_parameters"};
// The one pattern that PEFT writes by itself.
constexpr const char* kGateAndUpPattern = R"(.*\.gate_up_proj)";

void RefuseOtherAdapters(const JsonField& root, const Config& config) {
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
    if (!root.FindSet(key) || llvm::is_contained(kPlainLoraKeys, key)) continue;
    if (!AdaptsBareParameters(config) || !llvm::is_contained(kBareKeys, key) ||
        (key.ends_with("_pattern") &&
         root[key].Keys() != std::vector<std::string>{kGateAndUpPattern})) {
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

bool ChoosesBy(const JsonField& root, const char* key,
               const std::string& name) {
  const std::optional<JsonField> field = root.FindSet(key);
  return field && Chooses(*field, name);
}

bool ChoosesBare(const JsonField& root, const TargetPlace& place) {
  return ChoosesBy(root, "target_parameters", place.name) ||
         ChoosesBy(root, "target_modules", place.target);
}

double ReadLoraAlpha(const JsonField& root) {
  const std::optional<JsonField> alpha = root.Find("lora_alpha");
  return alpha ? alpha->Real() : 8;
}

double LoraScale(const JsonField& root, double alpha, int64_t rank) {
  const auto real = static_cast<double>(rank);
  return alpha / (root.BoolOr("use_rslora", false) ? std::sqrt(real) : real);
}

// Where `target_modules` chooses gate and up, PEFT overwrites the patterns.
void ReadGateAndUp(const JsonField& root, const TargetPlace& place,
                   Adapter::Factors& factors) {
  double alpha = ReadLoraAlpha(root);
  if (ChoosesBy(root, "target_modules", place.target)) {
    factors.rank *= 2;
    alpha *= 2;
  } else {
    if (const auto ranks = root.FindSet("rank_pattern"))
      factors.rank = (*ranks)[kGateAndUpPattern].Int(1, models::kMaxWidth);
    if (const auto alphas = root.FindSet("alpha_pattern"))
      alpha = (*alphas)[kGateAndUpPattern].Real();
  }
  factors.scale = LoraScale(root, alpha, factors.rank);
}

// Factors, and the module whose name theirs would start with.
using WantedFactors = std::pair<std::string, Adapter::Factors>;

// What the adapter may have for a parameter, in the order in which to try it.
std::vector<WantedFactors> FactorsWanted(const JsonField& root,
                                         const Config& config,
                                         const Adapter& adapter,
                                         const Shapes& shapes,
                                         const std::string& name) {
  const Dims& shape = shapes.at(name);
  const auto at = [&](const SavedPlace& place) {
    return Adapter::Factors{
        .place = place, .rank = adapter.rank, .scale = adapter.scale};
  };
  std::vector<WantedFactors> wanted;
  if (shape.size() == 2 && models::IsMatrix(name, shape)) {
    for (const SavedPlace& place : config.saved.PlacesOf(name, shape, shapes))
      wanted.emplace_back(place.Module(0), at(place));
    return wanted;
  }
  const auto place = FindBareParameter(config, name, shape);
  if (!place || !ChoosesBare(root, *place)) return wanted;
  const std::string down = DownOfExperts(models::ParentOf(name)) + ".weight";
  const auto of_down = FindBareParameter(config, down, shapes.at(down));
  wanted.emplace_back(
      place->FactorModule(of_down && ChoosesBare(root, *of_down)), at(*place));
  if (place->is_gate_and_up()) ReadGateAndUp(root, *place, wanted[0].second);
  return wanted;
}

// The module's factors, if the adapter has either. Adds their names to `taken`.
std::optional<Adapter::Factors> TakeFactors(const WantedFactors& wanted,
                                            const Adapter& adapter,
                                            std::set<std::string>& taken) {
  Adapter::Factors factors = wanted.second;
  factors.a = adapter.file->Find(wanted.first + ".lora_A.weight");
  factors.b = adapter.file->Find(wanted.first + ".lora_B.weight");
  if (factors.a == nullptr && factors.b == nullptr) return std::nullopt;
  if (factors.a == nullptr || factors.b == nullptr) {
    Refuse("{0} has '{1}' without its other factor", kAdapterWeights,
           (factors.a != nullptr ? factors.a : factors.b)->name);
  }
  const SavedPlace& place = factors.place;
  const int64_t ranks = factors.rank * place.experts;
  for (const auto& [x, shape] :
       {std::pair(factors.a, Dims{ranks, place.columns}),
        std::pair(factors.b, Dims{place.saved_rows(), ranks})}) {
    if (x->shape != shape) {
      Refuse("{0}: tensor '{1}' is {2}, but 'r' and the config imply {3}",
             std::string(x->path), x->name, FormatShape(x->shape),
             FormatShape(shape));
    }
    taken.insert(adapter.file->FindFloats(x->name).name);
  }
  return factors;
}

void FindFactors(
    const std::map<std::string, std::vector<WantedFactors>>& wanted,
    Adapter& adapter) {
  if (adapter.file->Tensors().empty()) {
    Refuse("{0} has no {1} beside it, and pickled adapters are not read",
           kAdapterConfig, kAdapterWeights);
  }
  std::set<std::string> taken;
  for (const auto& [name, ways] : wanted) {
    for (const WantedFactors& way : ways) {
      const auto factors = TakeFactors(way, adapter, taken);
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
  Shapes shapes;
  std::map<std::string, std::vector<WantedFactors>> wanted;
  const auto read = [&](const JsonField& root) {
    RefuseOtherAdapters(root, config);
    adapter.rank = root.IntOr("r", 8, 1, models::kMaxWidth);
    if (const auto dropout = root.Find("lora_dropout"))
      adapter.dropout = dropout->Real();
    adapter.scale = LoraScale(root, ReadLoraAlpha(root), adapter.rank);
    shapes = ParameterShapes(config);
    for (const auto& [name, shape] : shapes)
      wanted[name] = FactorsWanted(root, config, adapter, shapes, name);
  };
  if (!ReadSideFile(folder, kAdapterConfig, read)) return std::nullopt;
  adapter.file = std::make_shared<Checkpoint>(folder, kAdapterWeights);
  FindFactors(wanted, adapter);
  ReadSideFile(folder, kAdapterConfig, [&](const JsonField& root) {
    for (const auto& [matrix, factors] : adapter.factors) {
      const auto bare = FindBareParameter(config, matrix, shapes.at(matrix));
      if (bare && ChoosesBare(root, *bare)) continue;
      llvm::StringRef module = factors.a->name;
      module.consume_front("base_model.model.");
      module.consume_back(".lora_A.weight");
      RefuseUnchosen(root, module);
    }
  });
  return adapter;
}

}  // namespace memplan::hf
