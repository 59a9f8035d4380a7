// The results of a branch, which both of its arms must leave in one place.
#pragma once

#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// The nodes and storages that the graph's last entry point gains from now on.
class Arm {
 public:
  explicit Arm(Graph& graph);

  // Leaves each of `values` in the result of the same position, shape and type,
  // which must be dense, and a storage of its own that the arm has not used.
  // Where a value is all of a storage that the arm made, the arm's nodes write
  // the result in its place; other values are copied. Tensors of the arm that
  // the caller holds are void afterwards.
  void Yield(std::vector<Tensor> values, llvm::ArrayRef<Tensor> results,
             OriginId origin);

 private:
  bool Owns(const Tensor& value) const;
  bool Move(const Tensor& from, const Tensor& to, std::vector<Tensor>& values);

  Graph& graph_;
  size_t first_node_;
  size_t first_storage_;
};

}  // namespace memplan
