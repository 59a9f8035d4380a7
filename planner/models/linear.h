// A decoder's linear layers, as one rank computes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/parallel/sharding.h"

namespace memplan::models {

class DecoderBuilder;

// The module that holds a parameter, or another module.
inline std::string ParentOf(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

struct Linear {
  // Such as "model.layers.0.mlp.up_proj".
  std::string module;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Partition partition = Partition::kRows;
  bool biased = false;
  // As in Parameter.
  int64_t heads = 0;

  Parameter weight() const {
    return {module + ".weight", {outputs, inputs}, partition, heads};
  }
  Parameter bias() const {
    return {
        module + ".bias",
        {outputs},
        partition == Partition::kColumns ? Partition::kReplicated : partition,
        heads};
  }
};

// A linear layer for each of `experts`, with their parameters stacked.
struct RoutedLinear {
  Linear each;
  int64_t experts = 0;

  Parameter weight() const {
    return {each.weight().name,
            {experts, each.outputs, each.inputs},
            each.partition == Partition::kColumns ? Partition::kExpertColumns
                                                  : Partition::kExpertRows};
  }
  Parameter bias() const {
    return {each.bias().name,
            {experts, each.outputs},
            each.partition == Partition::kColumns ? Partition::kExperts
                                                  : Partition::kExpertRows};
  }
};

// Whether the module's matrix is looked up rather than multiplied by.
inline bool IsEmbedding(const std::string& module) {
  return module.starts_with("model.embed_");
}

std::vector<Parameter> ParametersOf(const std::vector<Linear>& layers);

// Of what is not trained: this rank's parts as one weight, one after another
// along the first axis.
Tensor StackedWeight(DecoderBuilder& build, const std::string& name,
                     const std::vector<Parameter>& parts);
// This rank's part, in the type that it is stored in.
Tensor StoredParameter(DecoderBuilder& build, const Parameter& parameter);
// In the type that the model computes in.
Tensor ParameterToCompute(DecoderBuilder& build, const Parameter& parameter);

// x @ weight^T + added, which broadcasts. Leaves out the layer's bias.
Tensor Project(DecoderBuilder& build, const Linear& layer, const Tensor& x,
               const std::optional<Tensor>& added = std::nullopt);

// The same with its bias, in steps named after it.
Tensor ApplyLinear(DecoderBuilder& build, const Linear& layer, const Tensor& x);

// The layer's weight, for other uses than Project. A quantised one is unpacked
// into the arena.
Tensor MatrixToCompute(DecoderBuilder& build, const Linear& layer);

// Passes x[rows, slots or 1, inputs] through the one of this rank's experts
// that choices[rows, slots] names, or gives zeros. Ranks that divide the inputs
// each add their share of the bias.
Tensor Project(DecoderBuilder& build, const RoutedLinear& layer,
               const Tensor& x, const Tensor& choices);

// As OwnRows, if the embedding is quantised.
std::optional<Tensor> LookUpPacked(DecoderBuilder& build, const Linear& table,
                                   const Tensor& ids);

// Sums the ranks' partial results into the hidden state's shape.
Tensor SumOverRanks(DecoderBuilder& build, const Tensor& x);

// Linear layers on one input, of whose outputs each rank computes some. Where
// their weights can be stored as one matrix they are, so that one product can
// serve them all. Borrows the builder.
class ColumnParallel {
 public:
  // `joint_module` names the one matrix.
  ColumnParallel(DecoderBuilder& build, std::string joint_module,
                 std::vector<Linear> layers);

  // The output of one layer.
  Tensor One(size_t layer, const Tensor& x) const;
  // Those of all, side by side, from one product. Nothing unless the builder
  // merges steps and the weights allow it.
  std::optional<Tensor> All(const Tensor& x) const;
  // How many outputs this rank has of `count` layers from `first` on.
  int64_t WidthOf(size_t first, size_t count = 1) const;

 private:
  Tensor StackedRows(int64_t first, int64_t count, const Tensor& x) const;

  DecoderBuilder& build_;
  std::string joint_module_;
  std::vector<Linear> layers_;
  std::optional<Tensor> weights_;
  std::optional<Tensor> biases_;
};

// A linear layer of whose inputs each rank has some. Adds its result to
// any `residual`, in a step of `sum_name` unless the product can do it.
Tensor RowParallel(DecoderBuilder& build, const Linear& layer, const Tensor& x,
                   const std::optional<Tensor>& residual, const char* sum_name);

}  // namespace memplan::models
