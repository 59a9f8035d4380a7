// One pipeline stage of a decoder, while its entry points are built.
#pragma once

#include <map>
#include <memory>
#include <numeric>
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

struct Stage {
  // The storages' contents keep it until the weights file is written.
  std::shared_ptr<const Model> model;
  int64_t index;
  Graph& graph;
  // The call scalars of decode, as schema/decoder_ports.h describes them.
  VariableId lane{};
  VariableId row{};
  VariableId cleared{};
  // See DecoderBuilder::Shared.
  std::map<std::string, Tensor> shared;
  // In training, the parameters so far, in the order of their first use.
  std::vector<FsdpUnit> units;
  // And the buffers, which are in no unit.
  std::vector<FsdpUnit::Member> buffers;

  bool is_first() const { return index == 0; }
  bool is_last() const { return index + 1 == model->recipe.pp; }
  auto layers() const {
    const auto counts = model->recipe.stage_layers.begin();
    const int64_t begin = std::reduce(counts, counts + index);
    return llvm::seq(begin, begin + counts[index]);
  }
};

// Which rows of the batch a call has.
enum class RowChoice : uint8_t { kAll, kOne };

// Builds one entry point of a stage.
class DecoderBuilder : public RankBuilder {
 public:
  DecoderBuilder(Stage& of, EntryPoint& entry, Tokens call,
                 RowChoice rows = RowChoice::kAll)
      : RankBuilder(of.graph, entry, of.model->mesh,
                    rows == RowChoice::kOne ? 1
                                            : of.model->recipe.batch *
                                                  of.model->recipe.microbatches,
                    call),
        stage(of),
        spec(of.model->spec),
        recipe(of.model->recipe),
        batch(rows == RowChoice::kOne ? 1 : recipe.batch) {}

  // The call's part of state that is [lanes, the recipe's batch, ...].
  Tensor RowsOfCall(const Tensor& state) const {
    const Tensor rows = Select(state, 0, stage.lane);
    return batch == recipe.batch ? rows
                                 : Unsqueeze(Select(rows, 0, stage.row), 0);
  }

  // Whether elementwise steps are fused with their neighbours.
  bool fuses_pointwise() const { return recipe.mode == Mode::kDecode; }
  // Whether independent steps of one kind become one step. A single token is so
  // little work that the number of steps sets its speed. With more tokens it
  // would cost memory, since all their operands are then live together.
  bool merges_steps() const {
    return fuses_pointwise() && tokens.count == 1 && !tokens.context_parallel;
  }

  // A tensor that the stage's entry points share, made on its name's first use.
  Tensor Shared(const std::string& name, DType dtype, const Dims& shape,
                BufferRole role, Space space) {
    const auto [found, is_new] = stage.shared.try_emplace(name);
    if (is_new) found->second = New(name, dtype, shape, role, space);
    return found->second;
  }

  Stage& stage;
  const DecoderSpec& spec;
  const Recipe& recipe;
  // The rows of the call, or of one of its micro-batches.
  const int64_t batch;

  // What mixers need of the call, set before the first layer is built. A call
  // with a whole sequence has no caches.
  Positions positions;
  CacheAccess* caches = nullptr;
  std::optional<RowProgress> progress;
  // Of a call without caches, by layer, for the layers that read another's.
  std::map<int64_t, Qkv> attended;
  // By layer, the keys that its indexer has selected.
  std::map<int64_t, Tensor> selected;
  // While it is set, training takes parameters for buffers.
  bool without_gradients = false;
  // Those of the layers from the stage's first on; see LayerInputs.
  std::optional<Tensor> layer_inputs;
};

// These add the entry points that schema/decoder_ports.h describes to the graph
// of a stage: those of --mode forward or decode, and those of --mode train.
// `repeats` is as in WritePipeline.
void WriteInference(Stage& stage);
void WriteTraining(Stage& stage, bool repeats);

}  // namespace memplan::models
