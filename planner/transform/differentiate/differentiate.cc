#include "planner/transform/differentiate/differentiate.h"

#include <optional>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/node_writer.h"
#include "planner/ops/gradients.h"
#include "planner/ops/ops.h"

namespace memplan {
namespace {

// Gives each value that a later node wholly overwrites a storage of its own.
void SeparateValues(Graph& graph, std::span<Node> forward) {
  std::map<StorageId, int64_t> writes_left;
  for (const Node& node : forward) {
    for (const Operand& x : node.operands) {
      if (Writes(x.access)) ++writes_left[x.tensor.storage];
    }
  }
  std::map<StorageId, StorageId> moved;
  const auto move = [&](Operand& x) {
    const auto found = moved.find(x.tensor.storage);
    if (found != moved.end()) x.tensor.storage = found->second;
  };
  for (Node& node : llvm::reverse(forward)) {
    for (Operand& x : node.operands) {
      if (!Writes(x.access)) continue;
      const StorageId id = x.tensor.storage;
      move(x);
      if (--writes_left[id] == 0 || Reads(x.access) ||
          graph.storage(id).space != Space::kArena ||
          !CoversStorage(graph, x.tensor)) {
        continue;
      }
      moved[id] = static_cast<StorageId>(graph.storages.size());
      graph.storages.push_back(Storage(graph.storage(id)));
    }
    for (Operand& x : node.operands) {
      if (x.access == Access::kRead) move(x);
    }
  }
}

// What the forward nodes that have been retraced write.
class LaterWrites {
 public:
  void Add(const Node& node) {
    for (const Operand& x : node.operands) {
      if (Writes(x.access)) views_[x.tensor.storage].push_back(x.tensor);
    }
  }

  bool ChangeAnInputOf(const Node& node) const {
    return llvm::any_of(node.operands, [&](const Operand& x) {
      const auto found = views_.find(x.tensor.storage);
      return Reads(x.access) && found != views_.end() &&
             llvm::any_of(found->second, [&](const Tensor& written) {
               return MayOverlap(written, x.tensor);
             });
    });
  }

 private:
  std::map<StorageId, std::vector<Tensor>> views_;
};

// Throws Unsupported if it cannot.
void Retrace(Node& node, Gradients& grads) {
  const bool is_active = grads.Retrace(node);
  std::optional<Tensor> g;
  bool is_first = true;
  for (const Operand& result : node.operands) {
    if (!Writes(result.access)) continue;
    const std::optional<Tensor> own = grads.Of(result.tensor);
    if (std::exchange(is_first, false)) {
      g = own;
    } else {
      Require(!own);
    }
    // What this result replaces gets nothing from its readers.
    if (own && !Reads(result.access) && grads.Wants(result.tensor))
      grads.out().Fill(grads.Detach(result.tensor), 0);
  }
  if (!g || !is_active) return;
  const auto rule = RulesOf(node.op).gradient;
  Require(rule != nullptr);
  rule(node, *g, grads);
}

}  // namespace

Derivative Differentiate(Graph& graph, std::span<Node> forward,
                         std::span<const StorageId> variables, StorageId result,
                         StorageId seed) {
  SeparateValues(graph, forward);
  Derivative derivative;
  Gradients grads(graph, derivative.nodes, variables);
  for (const Node& node : forward) grads.Follow(node);
  grads.Set(result, seed);
  LaterWrites later;
  for (Node& node : llvm::reverse(forward)) {
    const Origin origin = graph.origins[Index(node.origin)];
    if (llvm::any_of(node.operands, [&](const Operand& x) {
          return Writes(x.access) && grads.Of(x.tensor);
        })) {
      grads.out().set_origin(graph.AddOrigin(
          {origin.name + ".backward", origin.op + "_backward", origin.module}));
    }
    const size_t first = derivative.nodes.size();
    try {
      Retrace(node, grads);
    } catch (const Unsupported&) {
      Refuse("--mode train has no gradient for the {0} step of '{1}'",
             std::string(OpName(node.op)), origin.name);
    }
    LaterWrites own;
    own.Add(node);
    const bool in_place = own.ChangeAnInputOf(node);
    for (const Node& made : std::span(derivative.nodes).subspan(first)) {
      if (later.ChangeAnInputOf(made) ||
          (in_place && own.ChangeAnInputOf(made)))
        Refuse("the gradient of '{0}' needs a value that is overwritten",
               origin.name);
    }
    later.Add(node);
  }
  for (const StorageId variable : variables) {
    if (!grads.Of({variable})) grads.Zero(variable);
    derivative.gradients[variable] = grads.Of({variable})->storage;
  }
  return derivative;
}

}  // namespace memplan
