// The state of a backward pass, as a primitive's `gradient` rule sees it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "planner/build/node_writer.h"
#include "planner/ir/graph.h"

namespace memplan {

// A tensor's gradient is the same view of another storage.
class Gradients {
 public:
  // Appends to `nodes`. It finds gradients with respect to `variables`.
  Gradients(Graph& graph, std::vector<Node>& nodes,
            std::span<const StorageId> variables)
      : out_(graph, nodes),
        variables_(variables.begin(), variables.end()),
        active_(variables_) {}

  NodeWriter& out() { return out_; }

  // Each forward node, in order, comes here before any rule runs.
  void Follow(const Node& node);
  // Whether `x` depends on a variable.
  bool Wants(const Tensor& x) const { return active_.contains(x.storage); }
  bool IsVariable(const Tensor& x) const {
    return variables_.contains(x.storage);
  }

  // The sum so far.
  std::optional<Tensor> Of(Tensor x) const;
  void Set(StorageId x, StorageId gradient) { sums_[x] = gradient; }

  // The same view of a new storage.
  Tensor Mirror(Tensor x, std::optional<DType> dtype = std::nullopt);
  // Adds `part`, a mirror of x. Sums are new values, which may yet run in
  // place.
  void Accumulate(const Tensor& x, const Tensor& part);
  // Adds `g`, which has one element for each of the view's, repeated or not.
  void PassOn(const Tensor& x, const Tensor& g);
  // The same, where `write` stores those elements.
  void Contribute(const Tensor& x,
                  llvm::function_ref<void(const Tensor&)> write);

  // Gives the forward node a result with one number for each row of `x`.
  Tensor SaveRows(Node& node, size_t operand, const Tensor& x, DType dtype,
                  const char* suffix);

 private:
  NodeWriter out_;
  std::set<StorageId> variables_;
  // What depends on them.
  std::set<StorageId> active_;
  // Values may share one.
  std::map<StorageId, StorageId> sums_;
};

}  // namespace memplan
