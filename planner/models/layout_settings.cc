// The settings that divide a model among ranks.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "planner/models/setting_reader.h"
#include "schema/limits.h"

namespace memplan::models {
namespace {

// The layers, but the first, at which a stage may begin: none from there on
// reads the work of one before.
std::vector<int64_t> PossibleCuts(const DecoderSpec& spec) {
  std::vector<int64_t> cuts;
  int64_t needed = INT64_MAX;
  for (int64_t layer = std::ssize(spec.layers) - 1; layer > 0; --layer) {
    needed = std::min(needed, spec.layers[layer].Source().value_or(layer));
    if (needed == layer) cuts.push_back(layer);
  }
  std::ranges::reverse(cuts);
  return cuts;
}

// Moves each stage's end to the nearest possible cut, unless they are `given`.
void KeepSourcesInStage(const DecoderSpec& spec, bool given,
                        std::vector<int64_t>& counts) {
  const std::vector<int64_t> cuts = PossibleCuts(spec);
  constexpr const char* kReason =
      "parts a layer from an earlier one whose keys it reads";
  if (counts.size() > cuts.size() + 1) {
    Refuse("--pp {0} {1}; this model has at most {2} stages", counts.size(),
           kReason, cuts.size() + 1);
  }
  auto next = cuts.begin();
  int64_t wanted = 0;
  int64_t begin = 0;
  for (int64_t stage = 0; stage + 1 < std::ssize(counts); ++stage) {
    wanted += counts[stage];
    if (given && !std::ranges::binary_search(cuts, wanted)) {
      Refuse(
          "--stage-layers {0}; a stage may begin at layer {1:$[, ]}, counting "
          "from 0",
          kReason, llvm::make_range(cuts.begin(), cuts.end()));
    }
    const int64_t later_cuts = std::ssize(counts) - 2 - stage;
    next = std::ranges::min_element(
        next, cuts.end() - later_cuts, {},
        [&](int64_t cut) { return std::abs(cut - wanted); });
    counts[stage] = *next - begin;
    begin = *next++;
  }
  counts.back() = std::ssize(spec.layers) - begin;
}

}  // namespace

std::string ResolveTensorParallel(const SettingReader& in) {
  std::string value = in.Count(in.recipe.tp, 1, kMaxWorldSize);
  std::vector<HeadCounts> mixers;
  for (const LayerSpec& layer : in.spec.layers) {
    if (const auto counts = layer.Heads()) mixers.push_back(*counts);
  }
  const auto first_misfit = [&](int64_t tp) {
    return llvm::find_if(mixers, [tp](const HeadCounts& of) {
      return of.heads % tp != 0 || (of.shared % tp != 0 && tp % of.shared != 0);
    });
  };
  const auto misfit = first_misfit(in.recipe.tp);
  if (misfit == mixers.end()) return value;
  std::vector<std::string> degrees;
  for (int64_t tp = 1; tp <= misfit->heads; ++tp) {
    if (first_misfit(tp) == mixers.end()) degrees.push_back(std::to_string(tp));
  }
  Refuse(
      "--tp {0} does not split {1} heads and {2} key-value heads evenly; "
      "choose from {3}",
      value, misfit->heads, misfit->shared, llvm::join(degrees, ", "));
}

std::string ResolveSequenceParallel(const SettingReader& in) {
  Recipe& recipe = in.recipe;
  std::string value = in.Choice(recipe.sequence_parallel);
  if (recipe.sequence_parallel && recipe.tp == 1) {
    recipe.sequence_parallel = false;
    recipe.notes.emplace_back(
        "--sequence-parallel changes nothing unless --tp is 2 or more.");
  }
  return value;
}

std::string ResolvePipeline(const SettingReader& in) {
  std::string value = in.Count(in.recipe.pp, 1, kMaxWorldSize);
  if (in.recipe.pp > std::ssize(in.spec.layers)) {
    Refuse("--pp {0} is more stages than the model's {1} layers", value,
           in.spec.layers.size());
  }
  return value;
}

std::string ResolveStageLayers(const SettingReader& in) {
  const int64_t layers = std::ssize(in.spec.layers);
  std::vector<int64_t>& counts = in.recipe.stage_layers;
  if (!in.text) {
    // The ends hold the embedding and the head, so they get a spare layer last.
    const int64_t stages = in.recipe.pp;
    const int64_t spare = layers % stages;
    counts.assign(stages, layers / stages);
    std::fill_n(counts.begin() + (stages - spare) / 2, spare, counts[0] + 1);
  } else {
    for (const llvm::StringRef word : llvm::split(*in.text, ',')) {
      int64_t& count = counts.emplace_back();
      if (word.trim().getAsInteger(10, count) || count < 1 || count > layers) {
        in.RefuseAsNot(
            Format("a list of numbers from 1 to {0}, such as 7,9,9,7", layers));
      }
    }
    if (std::ssize(counts) != in.recipe.pp) {
      Refuse("--stage-layers {0} has {1} stages, but --pp is {2}", *in.text,
             counts.size(), in.recipe.pp);
    }
    const int64_t sum = std::reduce(counts.begin(), counts.end());
    if (sum != layers) {
      Refuse("--stage-layers {0} adds up to {1}, but the model has {2} layers",
             *in.text, sum, layers);
    }
  }
  KeepSourcesInStage(in.spec, in.text.has_value(), counts);
  return Format("{0:$[,]}", llvm::make_range(counts.begin(), counts.end()));
}

std::string ResolveExpertSets(const SettingReader& in) {
  Recipe& recipe = in.recipe;
  const int64_t experts = in.spec.RoutedExperts();
  int64_t sets = 1;
  std::string value = in.Count(sets, 1, kMaxWorldSize);
  if (experts == 0) {
    if (sets > 1)
      Refuse("--ep {0} divides experts, and this model has none", value);
    return in.text ? value : "";
  }
  const int64_t ranks = recipe.tp * recipe.dp * recipe.fsdp;
  recipe.ep = sets;
  if (sets <= experts && ranks % sets == 0) return value;
  if (sets <= experts && sets > ranks) {
    Refuse(
        "--ep {0} adds no ranks, but divides the experts among those of --tp, "
        "--dp and --fsdp; raise one of them until their product, now {1}, is a "
        "multiple of {0}",
        value, ranks);
  }
  std::vector<std::string> degrees;
  for (int64_t ep = 1; ep <= std::min(experts, ranks); ++ep) {
    if (ranks % ep == 0) degrees.push_back(std::to_string(ep));
  }
  Refuse(
      "--ep {0} must divide the {1} ranks of --tp, --dp and --fsdp, and be at "
      "most the {2} experts; choose from {3}",
      value, ranks, experts, llvm::join(degrees, ", "));
}

}  // namespace memplan::models
