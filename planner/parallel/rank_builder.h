// One pipeline stage of a decoder, while its entry points are written.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "planner/models/parameters.h"

namespace memplan::hf {

// The tokens of one call. Activations are [tokens * batch, features], with the
// tokens outermost, since that is the axis that collectives split.
struct Tokens {
  // Of a row, before padding.
  int64_t count = 0;
  // What this rank attends with, padding included.
  int64_t local = 0;
  // Whether context-parallel ranks divide them.
  bool spread = false;
  // Whether tensor-parallel ranks divide `local` between attention and MLP.
  bool scattered = false;
};

// Pads `count` until the layout divides it. A rank's tokens are `chunks` equal
// runs.
Tokens DivideTokens(const Recipe& recipe, int64_t count, int64_t chunks);

// Borrows its arguments.
class Stage {
 public:
  Stage(const Model& model, int64_t index, Graph& graph,
        Parameters& parameters);

  const Model& model() const { return *model_; }
  Graph& graph() const { return *graph_; }
  Parameters& parameters() const { return *parameters_; }

  int64_t index() const { return index_; }
  bool is_first() const { return index_ == 0; }
  bool is_last() const { return index_ + 1 == model_->recipe.pp; }
  int64_t begin_layer() const { return begin_layer_; }
  int64_t end_layer() const {
    return begin_layer_ + model_->recipe.stage_layers[index_];
  }

  // Weights and state that entry points share. `make` runs once for a name.
  const std::vector<Tensor>& Shared(
      const std::string& name, llvm::function_ref<std::vector<Tensor>()> make);

 private:
  const Model* model_;
  int64_t index_;
  int64_t begin_layer_;
  Graph* graph_;
  Parameters* parameters_;
  std::map<std::string, std::vector<Tensor>> shared_;
};

// Writes one entry point of a stage.
class Pass : public NodeWriter {
 public:
  Pass(Stage& of, EntryPoint& entry, Tokens call)
      : NodeWriter(of.graph(), entry.nodes),
        stage(of),
        config(of.model().config),
        recipe(of.model().recipe),
        mesh(of.model().mesh),
        tokens(call),
        entry_(entry) {}

  // What follows is the work of `module`, and is named `module`.`detail`.
  void Enter(const std::string& module, const std::string& op,
             const std::string& detail = "");

  // A port of i64 with a row for each of all the micro-batches. `token_split`
  // adds an axis of this rank's tokens.
  Tensor AddInput(const std::string& name,
                  std::optional<fb::SplitKind> token_split);

  // `shape` is the whole tensor's, for one data-parallel rank.
  void AddOutput(const std::string& name, const Tensor& x, Dims shape,
                 std::vector<fb::Split> splits);

  // Whether elementwise steps are fused with their neighbours.
  bool fuses() const { return recipe.mode == Mode::kDecode; }
  // Whether steps that could stand side by side are one step. A single token is
  // so little work that the number of steps sets its speed. With more it would
  // cost memory, since all their operands are then live together.
  bool joins() const { return fuses() && tokens.count == 1 && !tokens.spread; }

  fb::Split TokenSplit(fb::SplitKind kind) const;

  // `table`[P..., N] holds the entries from `first` on of one that ranks share.
  // Gives the entries `wanted`, which broadcasts to P, and zeros for those of
  // other ranks. One outside [0, limit) fails the run.
  Tensor TakeOwn(const Tensor& table, const Tensor& wanted, const Tensor& first,
                 int64_t limit);
  Tensor Take(const Tensor& table, const Tensor& wanted);

  Stage& stage;
  const Config& config;
  const Recipe& recipe;
  const Mesh& mesh;
  const Tokens tokens;

 private:
  fb::ShardingT ShardingOf(const Tensor& x, Dims shape,
                           std::vector<fb::Split> splits) const;

  EntryPoint& entry_;
};

}  // namespace memplan::hf
