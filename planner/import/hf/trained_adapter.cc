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
#include "planner/import/hf/bare_parameters.h"
#include "planner/import/hf/readers.h"
#include "planner/models/linear.h"
#include "schema/decoder_ports.h"
#include "schema/limits.h"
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

// Where transformers' modules have each matrix that can be adapted, by its
// module in the planner. PEFT adapts a fused matrix as a whole.
using LinearPlaces = std::map<std::string, TargetPlace>;

LinearPlaces FindLinearLayers(const Config& config, const Shapes& shapes) {
  LinearPlaces layers;
  for (const auto& [name, shape] : shapes) {
    const std::string module = models::ParentOf(name);
    if (auto bare = FindBareParameter(config, name, shape)) {
      layers[module] = std::move(*bare);
      continue;
    }
    if (shape.size() != 2 || !models::IsMatrix(name, shape)) continue;
    if (models::IsEmbedding(module) || module.ends_with(".mlp.gate")) continue;
    const auto places = config.saved.PlacesOf(name, shape, shapes);
    const auto fused = llvm::find_if(places, [](const SavedPlace& place) {
      return place.saved_rows() != place.rows;
    });
    SavedPlace place = fused == places.end() ? places[0] : *fused;
    place.name = NameInModules(config, place.name);
    layers[module] = {place, place.Module(0)};
  }
  return layers;
}

// `target` is in lower case, as are the names of all modules.
bool IsTarget(const std::string& target, const TargetPlace& place) {
  if (target == kAllLinear) return ShortName(place.name) != kHeadName;
  return ("." + place.target).ends_with("." + target);
}

std::string ListLeaves(const LinearPlaces& layers, const char* separator) {
  std::set<std::string> leaves;
  for (const auto& [module, place] : layers)
    leaves.insert(LeafOf(place.target).str());
  return llvm::join(leaves, separator);
}

void RefuseHalfOfFused(const LinearPlaces& layers, const LinearPlaces& chosen) {
  std::map<std::string, std::string> fused;
  for (const auto& [module, place] : chosen) {
    if (place.is_gate_and_up()) fused[place.name] = place.target;
  }
  for (const auto& [module, place] : layers) {
    if (!fused.contains(place.name) || chosen.contains(module)) continue;
    Refuse(
        "--lora-targets chooses '{0}' without its {1}, but PEFT adapts the two "
        "as one matrix; name both",
        fused[place.name], LeafOf(place.target));
  }
}

int64_t RankAt(const TargetPlace& place, int64_t rank) {
  return place.is_gate_and_up() ? 2 * rank : rank;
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
        "--lora-targets '{0}' names no linear layer that can be adapted; "
        "this model has {1}",
        target, ListLeaves(layers, ", "));
  }
  RefuseHalfOfFused(layers, chosen);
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
    const auto layer = layers.find(models::ParentOf(matrix));
    if (layer == layers.end()) {
      Refuse("{0} adapts '{1}', which --lora-rank leaves frozen",
             kAdapterWeights, matrix);
    }
    if (factors.rank != RankAt(layer->second, adapter.rank) ||
        std::abs(factors.scale - adapter.scale) >
            kRounding * std::abs(adapter.scale)) {
      Refuse(
          "{0}: --lora-rank trains '{1}' only at twice 'r' and at the scale of "
          "the other matrices, which 'rank_pattern', 'alpha_pattern' and "
          "'use_rslora' do not give it",
          kAdapterConfig, layer->second.name);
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
    const Dims sides = AsStack(shape);
    AxisRange box[] = {{0, 0, sides[0]}, {1, 0, sides[1]}, {2, 0, sides[2]}};
    for (const AxisRange& range : ranges)
      box[range.axis + sides.size() - shape.size()] = range;
    const auto [experts, rows, columns] = box;
    for (int64_t i = 0; i < experts.count * rows.count; ++i) {
      const int64_t expert = experts.begin + i / rows.count;
      const int64_t row = rows.begin + i % rows.count;
      std::vector<double> values(sides[2]);
      if (expert < sides[0] && row < sides[1]) {
        if (factor->is_a) {
          ReadRowOfA(factor->module, expert * sides[1] + row, values);
        } else {
          ReadRowOfB(factor->module, expert, row, values);
        }
      }
      values.resize(std::max(sides[2], columns.begin + columns.count));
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
    const TargetPlace& place = adapted_.at(factor.module);
    const Dims sides = AsStack(parameter.shape);
    const int64_t experts = sides[0];
    const int64_t rows = sides[1];
    const int64_t columns = sides[2];
    sharding.saved_name =
        decoder_ports::kAdapterPrefix +
        place.FactorModule(adapted_.contains(DownOfExperts(factor.module))) +
        (factor.is_a ? kLoraASuffix : kLoraBSuffix);
    if (factor.is_a) {
      sharding.saved_shape = {experts * rows, columns};
      sharding.saved_axes = {
          {1, 0}, {1, 0}, {experts * rows, columns}, {columns, 1}};
      return;
    }
    const int64_t width = columns * experts;
    sharding.saved_shape = {place.saved_rows(), width};
    sharding.saved_offset = place.first * width;
    sharding.saved_axes = {{experts, place.stacked ? 1 : 0},
                           {place.groups, place.period * width},
                           {rows / place.groups, width},
                           {columns, experts}};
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

  // [experts, rows, columns], with one expert for a plain matrix.
  static Dims AsStack(const Dims& shape) {
    return shape.size() == 2 ? Dims{1, shape[0], shape[1]} : shape;
  }

  static std::vector<double> SavedRun(const SavedTensor& x, int64_t first,
                                      int64_t count) {
    const DType dtype = *x.float_type();
    const int64_t width = ElementBytes(dtype);
    return AsDoubles(x.data.substr(first * width, count * width), dtype);
  }

  // `row` counts those of all experts. A new A is drawn as PyTorch draws a
  // linear layer's matrix.
  void ReadRowOfA(const std::string& module, int64_t row,
                  std::vector<double>& values) const {
    const int64_t columns = std::ssize(values);
    if (start_) {
      values = SavedRun(*start_->factors.at(module + ".weight").a,
                        row * columns, columns);
      return;
    }
    Digest seed;
    seed.AddBytes(module);
    const uint64_t of_module = seed.value();
    for (int64_t i = 0; i < columns; ++i) {
      values[i] = SeededNumber(of_module, row * columns + i) /
                  std::sqrt(static_cast<double>(columns));
    }
  }

  // `values` are zeros, as a new B stays.
  void ReadRowOfB(const std::string& module, int64_t expert, int64_t row,
                  std::vector<double>& values) const {
    if (!start_) return;
    const Adapter::Factors& saved = start_->factors.at(module + ".weight");
    const int64_t first = saved.place.SavedRow(row) * saved.rank;
    for (int64_t k = 0; k < saved.rank; ++k)
      values[k] =
          SavedRun(*saved.b, (first + k) * saved.place.experts + expert, 1)[0];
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
  double parameters = 0;
  bool adapts_experts = false;
  for (const auto& [module, place] : chosen) {
    const auto [owner, is_new] = owners.try_emplace(place.name, module);
    lora.adapted[module] = owner->second;
    const int64_t sides = place.rows + (is_new ? place.columns : 0);
    parameters +=
        static_cast<double>(place.experts * RankAt(place, lora.rank)) *
        static_cast<double>(sides);
    adapts_experts |= place.stacked;
  }
  const bool has_experts = llvm::any_of(shapes, [](const auto& parameter) {
    return llvm::StringRef(parameter.first).contains(".mlp.experts.");
  });
  recipe.notes.push_back(Format(
      "{0} {1:N} parameters, on {2} matrices: {3}.{4} All else is frozen{5}.",
      folder.adapter ? "The folder's adapter goes on training its"
                     : "The adapter trains",
      static_cast<int64_t>(std::min<double>(parameters, kMaxBytes)),
      owners.size(), ListLeaves(chosen, ", "),
      adapts_experts ? " Each stack of routed experts counts as one." : "",
      has_experts && !adapts_experts ? ", the routed experts too" : ""));
  return std::make_shared<WeightsWithFactors>(folder, std::move(chosen));
} catch (const Refusal& refusal) {
  return BadInput("{0}", refusal.what());
}

}  // namespace memplan::hf
