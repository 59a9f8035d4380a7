// One pipeline stage of a decoder, while its entry points are built.
#pragma once

#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "llvm/ADT/Sequence.h"
#include "planner/models/parameters.h"
#include "planner/parallel/rank_builder.h"

namespace memplan::models {

struct Stage {
  const Model& model;
  int64_t index;
  Graph& graph;
  ParameterStore& parameters;
  // The call scalar that chooses a cache, in decode.
  VariableId lane{};
  std::map<std::string, std::vector<Tensor>> shared;

  bool is_first() const { return index == 0; }
  bool is_last() const { return index + 1 == model.recipe.pp; }
  auto layers() const {
    const auto counts = model.recipe.stage_layers.begin();
    const int64_t begin = std::reduce(counts, counts + index);
    return llvm::seq(begin, begin + counts[index]);
  }

  // Weights and state that entry points share. `make` runs once for a name.
  const std::vector<Tensor>& Shared(
      const std::string& name, llvm::function_ref<std::vector<Tensor>()> make) {
    const auto [found, is_new] = shared.try_emplace(name);
    if (is_new) found->second = make();
    return found->second;
  }
};

// Builds one entry point of a stage.
class DecoderBuilder : public RankBuilder {
 public:
  DecoderBuilder(Stage& of, EntryPoint& entry, Tokens call)
      : RankBuilder(of.graph, entry, of.model.mesh,
                    of.model.recipe.batch * of.model.recipe.microbatches, call),
        stage(of),
        spec(of.model.spec),
        recipe(of.model.recipe) {}

  // Whether elementwise steps are fused with their neighbours.
  bool fuses_pointwise() const { return recipe.mode == Mode::kDecode; }
  // Whether independent steps of one kind become one step. A single token is so
  // little work that the number of steps sets its speed. With more tokens it
  // would cost memory, since all their operands are then live together.
  bool merges_steps() const {
    return fuses_pointwise() && tokens.count == 1 && !tokens.context_parallel;
  }

  Stage& stage;
  const DecoderSpec& spec;
  const Recipe& recipe;

  // What mixers need of the call, set before the first layer is built. A call
  // with a whole sequence has no caches.
  Rotation rotation;
  CacheAccess* caches = nullptr;
};

}  // namespace memplan::models
