#include "planner/import/hf/trained_adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "planner/import/hf/readers.h"
#include "schema/decoder_ports.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan::hf {
namespace {

using decoder_ports::kLoraASuffix;
using decoder_ports::kLoraBSuffix;

constexpr const char* kAllLinear = "all-linear";

// By the planner's names, so that they hold for every family.
constexpr const char* kDefaultTargets[] = {
    "q_proj",   "k_proj",    "v_proj",   "o_proj",   "gate_proj",
    "up_proj",  "down_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "kv_b_proj"};

llvm::StringRef LeafOf(llvm::StringRef module) {
  return module.substr(module.rfind('.') + 1);
}

// Where transformers' modules have each linear layer, by its module in the
// planner. PEFT adapts a fused matrix as a whole.
using LinearPlaces = std::map<std::string, SavedPlace>;

LinearPlaces FindLinearLayers(const Config& config, const Shapes& shapes) {
  LinearPlaces layers;
  for (const auto& [name, shape] : shapes) {
    if (shape.size() != 2 || !models::IsMatrix(name, shape)) continue;
    const std::string module = llvm::StringRef(name).rsplit('.').first.str();
    if (models::IsEmbedding(module) || module.ends_with(".mlp.gate")) continue;
    const auto places = config.saved.PlacesOf(name, shape, shapes);
    const auto fused = llvm::find_if(places, [](const SavedPlace& place) {
      return place.saved_rows() != place.rows;
    });
    SavedPlace& place = layers[module] =
        fused == places.end() ? places[0] : *fused;
    llvm::StringRef inside = place.name;
    if (inside == kHeadName) {
      place.name = config.head_module + ".weight";
    } else if (inside.consume_front("model.")) {
      place.name = config.decoder_module + "." + inside.str();
    }
  }
  return layers;
}

// `target` is in lower case, as are the names of all modules.
bool IsTarget(const std::string& target, const SavedPlace& place) {
  if (target == kAllLinear) return ShortName(place.name) != kHeadName;
  return ("." + place.Module(0)).ends_with("." + target);
}

std::string ListLeaves(const LinearPlaces& layers, const char* separator) {
  std::set<std::string> leaves;
  for (const auto& [module, place] : layers)
    leaves.insert(LeafOf(place.Module(0)).str());
  return llvm::join(leaves, separator);
}

LinearPlaces ChooseByTargets(const LinearPlaces& layers,
                             const std::vector<std::string>& targets) {
  LinearPlaces chosen;
  for (const auto& layer : layers) {
    if (targets.empty() &&
        llvm::is_contained(kDefaultTargets, LeafOf(layer.first))) {
      chosen.insert(layer);
    }
  }
  for (const std::string& target : targets) {
    bool matches = false;
    for (const auto& layer : layers) {
      if (!IsTarget(target, layer.second)) continue;
      chosen.insert(layer);
      matches = true;
    }
    if (matches) continue;
    Refuse(
        "--lora-targets '{0}' names no linear layer that can be adapted, as "
        "embeddings, routers and routed experts cannot; this model has {1}",
        target, ListLeaves(layers, ", "));
  }
  return chosen;
}

bool IsGiven(const models::Recipe& recipe, const char* setting) {
  return llvm::any_of(recipe.resolved, [&](const fb::SettingT& each) {
    return each.name == setting && each.given;
  });
}

// Gives the layers that it has factors for.
LinearPlaces ContinueAdapter(const Adapter& adapter, const LinearPlaces& layers,
                             models::Recipe& recipe) {
  models::Lora& lora = recipe.lora;
  const auto refuse = [](const char* flag, const std::string& value) {
    Refuse(
        "--{0} differs from the adapter of {1}, which training would start "
        "from; give --{0} {2}, or move the adapter out of the folder",
        flag, kAdapterConfig, value);
  };
  if (adapter.dropout != 0) {
    Refuse(
        "{0}: 'lora_dropout' is {1}, but --mode train has no dropout; set it "
        "to 0",
        kAdapterConfig, adapter.dropout);
  }
  if (lora.rank != adapter.rank)
    refuse("lora-rank", std::to_string(adapter.rank));
  // What rank-stabilised LoRA gives, plain LoRA does with another alpha.
  const double alpha = adapter.scale * static_cast<double>(adapter.rank);
  constexpr double kRounding = 1e-12;
  if (IsGiven(recipe, "lora-alpha") &&
      std::abs(lora.alpha - alpha) > kRounding * lora.alpha) {
    refuse("lora-alpha", models::ShortestText(alpha));
  }
  lora.alpha = alpha;
  std::ranges::find(recipe.resolved, "lora-alpha", &fb::SettingT::name)->value =
      models::ShortestText(alpha);
  LinearPlaces chosen;
  for (const auto& [matrix, factors] : adapter.factors) {
    const auto layer =
        layers.find(llvm::StringRef(matrix).rsplit('.').first.str());
    if (layer == layers.end()) {
      Refuse("{0} adapts '{1}', which --lora-rank leaves frozen",
             kAdapterWeights, matrix);
    }
    chosen.insert(*layer);
  }
  if (!lora.targets.empty() &&
      !std::ranges::equal(ChooseByTargets(layers, lora.targets), chosen, {},
                          &LinearPlaces::value_type::first,
                          &LinearPlaces::value_type::first)) {
    refuse("lora-targets", ListLeaves(chosen, ","));
  }
  return chosen;
}

// Uniform in (-1, 1). It depends on nothing else, so every layout starts alike.
double SeededNumber(uint64_t seed, int64_t index) {
  const uint64_t bits = XXH3_64bits_withSeed(&index, sizeof index, seed);
  constexpr int kBits = 24;
  return std::ldexp(static_cast<double>(bits >> (64 - kBits)) + 0.5,
                    1 - kBits) -
         1;
}

// The model's weights, and the factors beside them.
class WeightsWithFactors : public models::WeightSource {
 public:
  WeightsWithFactors(const Folder& folder, LinearPlaces adapted)
      : base_(folder.checkpoint),
        start_(folder.adapter),
        adapted_(std::move(adapted)) {}

  llvm::Error Read(const std::string& name, const Dims& shape,
                   llvm::ArrayRef<AxisRange> ranges, DType dtype,
                   ByteSink sink) override {
    const std::optional<Factor> factor = FindFactor(name);
    if (!factor) return base_->Read(name, shape, ranges, dtype, sink);
    AxisRange box[] = {{0, 0, shape[0]}, {1, 0, shape[1]}};
    for (const AxisRange& range : ranges) box[range.axis] = range;
    const auto [rows, columns] = box;
    for (int64_t row = rows.begin; row < rows.begin + rows.count; ++row) {
      std::vector<double> values(shape[1]);
      if (row < shape[0]) ReadRow(*factor, row, values);
      values.resize(std::max(shape[1], columns.begin + columns.count));
      sink(Converted({reinterpret_cast<const char*>(&values[columns.begin]),
                      columns.count * sizeof(double)},
                     DType::kF64, dtype));
    }
    return llvm::Error::success();
  }

  // Only factors are saved.
  void DescribeSavedForm(const Parameter& parameter,
                         fb::ShardingT& sharding) override {
    const Factor factor = FindFactor(parameter.name).value();
    const SavedPlace& place = adapted_.at(factor.module);
    const int64_t rows = parameter.shape[0];
    const int64_t columns = parameter.shape[1];
    const int64_t groups = factor.is_a ? 1 : place.groups;
    const int64_t period = factor.is_a ? rows : place.period;
    sharding.saved_name = decoder_ports::kAdapterPrefix + place.Module(0) +
                          (factor.is_a ? kLoraASuffix : kLoraBSuffix);
    sharding.saved_shape = {groups * period, columns};
    sharding.saved_offset = factor.is_a ? 0 : place.first * columns;
    sharding.saved_axes = {{1, 0},
                           {groups, period * columns},
                           {rows / groups, columns},
                           {columns, 1}};
  }

 private:
  struct Factor {
    std::string module;
    bool is_a = false;
  };

  static std::optional<Factor> FindFactor(llvm::StringRef name) {
    if (name.consume_back(kLoraASuffix)) return Factor{name.str(), true};
    if (name.consume_back(kLoraBSuffix)) return Factor{name.str(), false};
    return std::nullopt;
  }

  // `values` are zeros, as a new B stays. A new A is drawn as PyTorch draws a
  // linear layer's matrix.
  void ReadRow(const Factor& factor, int64_t row,
               std::vector<double>& values) const {
    const int64_t columns = std::ssize(values);
    if (start_) {
      const Adapter::Factors& saved =
          start_->factors.at(factor.module + ".weight");
      const SavedTensor& x = factor.is_a ? *saved.a : *saved.b;
      const int64_t bytes = columns * ElementBytes(*x.float_type());
      const int64_t at = factor.is_a ? row : saved.place.SavedRow(row);
      values = AsDoubles(x.data.substr(at * bytes, bytes), *x.float_type());
    } else if (factor.is_a) {
      Digest seed;
      seed.AddBytes(factor.module);
      const uint64_t of_module = seed.value();
      for (int64_t i = 0; i < columns; ++i) {
        values[i] = SeededNumber(of_module, row * columns + i) /
                    std::sqrt(static_cast<double>(columns));
      }
    }
  }

  std::shared_ptr<models::WeightSource> base_;
  std::optional<Adapter> start_;
  LinearPlaces adapted_;
};

}  // namespace

llvm::Expected<std::shared_ptr<models::WeightSource>> AddTrainedAdapter(
    const Folder& folder, models::Recipe& recipe) try {
  models::Lora& lora = recipe.lora;
  const Shapes shapes = ParameterShapes(folder.config);
  const LinearPlaces layers = FindLinearLayers(folder.config, shapes);
  LinearPlaces chosen = folder.adapter
                            ? ContinueAdapter(*folder.adapter, layers, recipe)
                            : ChooseByTargets(layers, lora.targets);
  if (chosen.empty()) {
    Refuse("--lora-rank finds nothing to adapt; give --lora-targets from {0}",
           ListLeaves(layers, ", "));
  }
  std::map<std::string, std::string> owners;
  int64_t parameters = 0;
  for (const auto& [module, place] : chosen) {
    const auto [owner, is_new] = owners.try_emplace(place.name, module);
    lora.adapted[module] = owner->second;
    parameters += lora.rank * (place.rows + (is_new ? place.columns : 0));
  }
  const bool has_experts = llvm::any_of(shapes, [](const auto& parameter) {
    return llvm::StringRef(parameter.first).contains(".mlp.experts.");
  });
  recipe.notes.push_back(Format(
      "{0} {1:N} parameters, on {2} matrices: {3}. All else is frozen{4}.",
      folder.adapter ? "The folder's adapter goes on training its"
                     : "The adapter trains",
      parameters, owners.size(), ListLeaves(chosen, ", "),
      has_experts ? ", the routed experts and their routers too" : ""));
  constexpr const char* kOfExpertsToo[] = {kAllLinear, "gate_proj", "up_proj",
                                           "down_proj"};
  if (has_experts && llvm::any_of(kOfExpertsToo, [&](const char* target) {
        return llvm::is_contained(lora.targets, target);
      })) {
    recipe.notes.emplace_back(
        "Given these targets, PEFT adapts the routed experts of some families "
        "too, and then needs more memory than this.");
  }
  return std::make_shared<WeightsWithFactors>(folder, std::move(chosen));
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf
