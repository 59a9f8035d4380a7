// The state of a backward pass, as a primitive's `gradient` rule sees it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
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
      : out_(graph, nodes), variables_(variables.begin(), variables.end()) {}

  NodeWriter& out() { return out_; }

  // Each forward node, in order, comes here before any rule runs.
  void Follow(const Node& node);
  // And then here, in reverse, just before its own rule. False if none of its
  // results depends on a variable.
  bool Retrace(const Node& node);
  // Whether `x`, as it was before the current node, depends on a variable.
  // Integers and bools never do.
  bool Wants(const Tensor& x) const;
  bool IsVariable(const Tensor& x) const {
    return variables_.contains(x.storage);
  }

  // The sum so far.
  std::optional<Tensor> Of(Tensor x) const;
  void Set(StorageId x, StorageId gradient);
  // Makes it zeros.
  void Zero(StorageId x);
  // That sum, which must exist, in a copy that the caller may change.
  Tensor Detach(const Tensor& x);

  // A new tensor of x's shape, which lies as x does if x is a whole storage.
  Tensor Mirror(Tensor x, std::optional<DType> dtype = std::nullopt);
  // Adds `part`, a mirror of x. Sums of whole storages are new values, which
  // may yet run in place.
  void Accumulate(const Tensor& x, const Tensor& part);
  // Adds `g`, which has one element for each of the view's, repeated or not.
  void PassOn(const Tensor& x, const Tensor& g);
  // The same, where `write` stores those elements.
  void Contribute(const Tensor& x,
                  llvm::function_ref<void(const Tensor&)> write);
  // Adds each element of `g` at its place, as a gather's gradient does.
  void ScatterInto(Places places, const Tensor& g, bool wrap_negative = false);

  // Gives the forward node a result with one number for each row of `x`, unless
  // it has it. A row takes in the last `axes` axes.
  Tensor SaveRows(Node& node, size_t operand, const Tensor& x, DType dtype,
                  const char* suffix, size_t axes = 1);

 private:
  struct ActiveWrite {
    const Node* node;
    Tensor result;
  };

  Tensor WholeOf(StorageId id) const;
  bool IsWhole(const Tensor& x) const { return CoversStorage(out_.graph(), x); }
  // Of a view that is only a part of its storage, without repeats: where its
  // sum lies, and whether that is still zeros.
  std::pair<Tensor, bool> OpenPart(const Tensor& x);

  NodeWriter out_;
  std::set<StorageId> variables_;
  // The results that depend on them, of the nodes that are not yet retraced.
  std::map<StorageId, std::vector<ActiveWrite>> active_;
  // Values may share one.
  std::map<StorageId, StorageId> sums_;
  // The sums that are not shared, and are put together a part at a time. Each
  // is zeros outside these views.
  std::map<StorageId, std::vector<Tensor>> parts_;
};

}  // namespace memplan
