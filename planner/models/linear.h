// A decoder's linear layers, as one rank computes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/parallel/rank_builder.h"

namespace memplan::hf {

// In the type that the model computes in.
Tensor ParameterToCompute(Pass& pass, const Parameter& parameter);

// x @ weight^T + added, which broadcasts.
Tensor Project(Pass& pass, const std::string& module, const Parameter& weight,
               const Tensor& x, const std::optional<Tensor>& added);

// Sums the ranks' partial results into the hidden state's shape.
Tensor SumOverRanks(Pass& pass, const Tensor& x);

// Linear layers on one input, of whose outputs each rank computes some. Where
// their weights can be stored as one matrix they are, so that one product can
// serve them all. Borrows the pass.
class ColumnParallel {
 public:
  struct Layer {
    // Within the module, such as "q_proj".
    std::string name;
    int64_t features = 0;
    Cut cut = Cut::kRows;
  };

  ColumnParallel(Pass& pass, std::string module, const std::string& joint_name,
                 std::vector<Layer> layers, bool biased);

  // The output of one layer.
  Tensor One(size_t layer, const Tensor& x) const;
  // Those of all, side by side, from one product. Nothing unless the pass joins
  // steps and the weights allow it.
  std::optional<Tensor> All(const Tensor& x) const;

 private:
  Parameter WeightOf(const Layer& layer) const;
  Parameter BiasOf(const Layer& layer) const;
  Tensor StackedRows(int64_t first, int64_t count, const Tensor& x) const;

  Pass& pass_;
  std::string module_;
  std::string joint_module_;
  std::vector<Layer> layers_;
  bool biased_;
  std::optional<Tensor> weights_;
  std::optional<Tensor> biases_;
};

// A linear layer of whose `features` each rank has some. Adds its result to
// `residual`, in a step of `sum_name` unless the product can do it.
Tensor RowParallel(Pass& pass, const std::string& module, const Tensor& x,
                   int64_t features, bool biased, const Tensor& residual,
                   const char* sum_name);

}  // namespace memplan::hf
