// One pipeline stage of a decoder, while its entry points are built.
#pragma once

#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/Sequence.h"
#include "planner/models/recipe.h"
#include "planner/parallel/rank_builder.h"

namespace memplan::models {

// What every part of a decoder is built from.
struct Model {
  DecoderSpec spec;
  Recipe recipe;
  Mesh mesh;
  std::shared_ptr<WeightSource> weights;
};

inline constexpr const char* kEmbedding = "model.embed_tokens";

// Serves one graph, and all of its entry points.
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // This rank's part, in the type that it is stored in.
  virtual Tensor Get(NodeWriter& out, const Parameter& parameter) = 0;

  // This rank's parts, one after another along the first axis, in one tensor.
  // Nothing if they are stored apart; otherwise they are not to be got singly.
  virtual std::optional<Tensor> GetStacked(
      NodeWriter& /*out*/, const std::string& /*name*/,
      const std::vector<Parameter>& /*parts*/) {
    return std::nullopt;
  }
};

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

// These add the entry points that schema/decoder_ports.h describes to the graph
// of a stage: those of --mode forward or decode, and those of --mode train.
// `repeats` is as in PipelineOptions.
void WriteInference(const std::shared_ptr<const Model>& model, int64_t stage,
                    Graph& graph);
void WriteTraining(const std::shared_ptr<const Model>& model, int64_t stage,
                   bool repeats, Graph& graph);

}  // namespace memplan::models
