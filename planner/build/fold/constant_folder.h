// Constant folding: steps that read only weights become weights.
#pragma once

#include <memory>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ir/scalar.h"

namespace memplan {

// Keeps the steps that it folds, and runs them on the CPU backend, so that a
// folded operator and one that runs cannot disagree. Nothing is computed until
// a value is asked for, by Numbers or through a storage's `contents`, which
// stay valid when the folder is gone or storages are renumbered.
//
// It borrows any graph in which no step writes a weight.
class ConstantFolder {
 public:
  explicit ConstantFolder(Graph& graph);

  bool IsConstant(const Tensor& x) const;
  // If the steps read only constants and what they write themselves, makes
  // weights of all that they write, and the caller drops them. No other step
  // may write those storages.
  bool Fold(llvm::ArrayRef<Node> steps);
  // A constant's elements in C order. Refuses more work than shapes could need.
  std::vector<Scalar> Numbers(const Tensor& x);

  int64_t folded_steps() const { return folded_steps_; }

 private:
  class Evaluator;

  Graph& graph_;
  std::shared_ptr<Evaluator> evaluator_;
  int64_t folded_steps_ = 0;
};

}  // namespace memplan
