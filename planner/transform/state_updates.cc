#include "planner/transform/state_updates.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "planner/analysis/ordering.h"
#include "planner/analysis/use_lists.h"
#include "planner/ir/relocation.h"

namespace memplan {
namespace {

// The operands of a kWhere without literals.
enum WhereOperand : int { kCondition, kIfTrue, kIfFalse, kSelected };

// A mask that is true at one place along one axis, and the same along others.
struct OneHot {
  size_t axis = 0;
  int64_t index = 0;
};

bool Applies(const Node& node, Function function, size_t literals) {
  return node.op == Op::kElementwise && node.attributes.function == function &&
         node.attributes.literals.size() == literals;
}

class MaskReader {
 public:
  MaskReader(const Graph& graph, const EntryPoint& entry)
      : graph_(graph), nodes_(entry.nodes), uses_(graph, entry) {}

  std::optional<OneHot> Read(const Tensor& mask) const {
    const Node* test = SoleWriter(mask);
    if (test == nullptr || !Applies(*test, Function::kEq, 1) ||
        test->attributes.compute != DType::kI64) {
      return std::nullopt;
    }
    const Tensor& places = test->operands.front().tensor;
    const int64_t count = ElementCount(places.shape);
    const int64_t index = test->attributes.literals[0].integer();
    if (!IsArange(places) || index < 0 || index >= count) return std::nullopt;
    std::optional<OneHot> found;
    for (size_t axis = 0; axis < mask.rank(); ++axis) {
      if (mask.shape[axis] == 1 || mask.strides[axis] == 0) continue;
      if (mask.shape[axis] != count || mask.strides[axis] != 1) {
        return std::nullopt;
      }
      found = OneHot{axis, index};
    }
    return found;
  }

 private:
  bool IsWhole(const Tensor& x) const {
    return IsContiguous(x.layout()) && CoversStorage(graph_, x);
  }

  // The node that alone writes the tensor's storage, all of it, in C order.
  const Node* SoleWriter(const Tensor& x) const {
    const std::optional<Use> definition = uses_.Definition(x.storage);
    if (!definition) return nullptr;
    const Node& writer = nodes_[definition->node];
    const Tensor& result = writer.tensor(definition->operand);
    return result.dtype == x.dtype && IsWhole(result) ? &writer : nullptr;
  }

  bool IsArange(const Tensor& x) const {
    const Node* fill = SoleWriter(x);
    if (fill == nullptr || fill->op != Op::kFill || !IsWhole(x) ||
        (x.dtype != DType::kI64 && x.dtype != DType::kI32)) {
      return false;
    }
    const auto& literals = fill->attributes.literals;
    return literals.size() == 2 && literals[0].integer() == 0 &&
           literals[1].integer() == 1;
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists uses_;
};

// Whether the node is a where() whose last three operands have one type, and
// whose result is a storage apart from the others.
bool IsPlainWhere(const Node& node) {
  if (!Applies(node, Function::kWhere, 0)) return false;
  const Tensor& result = node.tensor(kSelected);
  return std::all_of(node.operands.begin() + kIfTrue, node.operands.end() - 1,
                     [&](const Operand& x) {
                       return x.tensor.dtype == result.dtype &&
                              x.tensor.storage != result.storage;
                     });
}

// One operand of a node, or an output, whose `node` is past the last.
struct OperandUse {
  size_t node = 0;
  size_t position = 0;
  Operand* operand = nullptr;

  bool operator<(const OperandUse& other) const { return node < other.node; }
};

class UpdateFolder {
 public:
  UpdateFolder(const Graph& graph, EntryPoint& entry)
      : graph_(graph),
        nodes_(entry.nodes),
        uses_(graph.storages.size()),
        is_input_(graph.storages.size()),
        outlives_call_(graph.storages.size()) {
    for (size_t i = 0; i < graph.storages.size(); ++i) {
      outlives_call_[i] = graph.storages[i].space == Space::kState;
    }
    for (const Port& input : entry.inputs) {
      const uint32_t id = Index(input.operand.tensor.storage);
      is_input_[id] = true;
      outlives_call_[id] = input.operand.access == Access::kUpdate;
    }
    const auto note = [&](size_t node, size_t position, Operand& operand) {
      if (!operand.present()) return;
      UsesOf(operand.tensor.storage).push_back({node, position, &operand});
    };
    for (size_t i = 0; i < nodes_.size(); ++i) {
      for (size_t k = 0; k < nodes_[i].operands.size(); ++k) {
        note(i, k, nodes_[i].operands[k]);
      }
    }
    for (Port& output : entry.outputs) note(nodes_.size(), 0, output.operand);
  }

  // Backwards, since folding a copy exposes the one that filled its source.
  // What precedes the last loop or event is left alone: there, the order of the
  // list is not the order of execution. A branch only skips nodes, so it is
  // safe to take both arms as running, provided that the copy is in neither.
  void Run() {
    size_t straight_from = 0;
    const std::vector<Nesting> nesting = FindNesting(nodes_);
    for (size_t i = 0; i < nodes_.size(); ++i) {
      const Op op =
          nodes_[nodes_[i].op == Op::kEnd ? *nesting[i].opener : i].op;
      if (IsControl(op) && op != Op::kIf && op != Op::kElse) {
        straight_from = i + 1;
      }
    }
    const bool one_stream = std::ranges::all_of(
        nodes_, [](const Node& node) { return node.stream == 0; });
    // A fold can also clear the way for one that was tried before it.
    for (bool again = one_stream; std::exchange(again, false);) {
      for (size_t i = nodes_.size(); i-- > straight_from;) {
        if (!nesting[i].opener && IsCandidate(nodes_[i]) &&
            UsesOf(nodes_[i].tensor(CopyOp::kX).storage).front().node >=
                straight_from) {
          again |= TryFold(i);
        }
      }
    }
    std::erase_if(nodes_, CopiesOntoItself);
  }

 private:
  std::vector<OperandUse>& UsesOf(StorageId id) { return uses_[Index(id)]; }

  // A copy of a whole temporary to a lasting place.
  bool IsCandidate(const Node& node) const {
    if (node.op != Op::kCopy) return false;
    const Tensor& from = node.tensor(CopyOp::kX);
    const Tensor& to = node.tensor(CopyOp::kY);
    return outlives_call_[Index(to.storage)] &&
           graph_.storage(from.storage).space == Space::kArena &&
           !is_input_[Index(from.storage)] && from.dtype == to.dtype &&
           to.terms.empty() && CoversStorage(graph_, from);
  }

  // Moves the temporary, and moves it back if that changed a value.
  bool TryFold(size_t copy) {
    const Tensor source = nodes_[copy].tensor(CopyOp::kX);
    const Tensor target = nodes_[copy].tensor(CopyOp::kY);
    std::vector<OperandUse>& moved = UsesOf(source.storage);
    std::vector<OperandUse>& resident = UsesOf(target.storage);
    const Relocation relocation(source, target);
    std::vector<Tensor> other_places;
    for (const OperandUse& use : moved) {
      std::optional<Tensor> place = relocation.Apply(use.operand->tensor);
      // An embedder's kernel expects the layout that the model gave it.
      const bool opaque =
          use.node < nodes_.size() && HasEffects(nodes_[use.node].op);
      if (!place || opaque) return false;
      other_places.push_back(std::move(*place));
    }
    const auto swap_places = [&] {
      for (size_t i = 0; i < moved.size(); ++i) {
        std::swap(moved[i].operand->tensor, other_places[i]);
      }
    };
    swap_places();
    if (!KeepsValues(moved, resident, copy, target)) {
      swap_places();
      return false;
    }
    std::vector<OperandUse> merged;
    std::merge(resident.begin(), resident.end(), moved.begin(), moved.end(),
               std::back_inserter(merged));
    // A copy that now does nothing needs no value, and stops no later fold.
    std::erase_if(merged, [&](const OperandUse& use) {
      return use.node < nodes_.size() && CopiesOntoItself(nodes_[use.node]);
    });
    resident = std::move(merged);
    moved.clear();
    return true;
  }

  // Up to the copy, the target's users must not see the temporary's writes;
  // after it, the temporary's users must not see the target's.
  bool KeepsValues(llvm::ArrayRef<OperandUse> moved,
                   llvm::ArrayRef<OperandUse> resident, size_t copy,
                   const Tensor& target) const {
    const auto between = [](llvm::ArrayRef<OperandUse> uses, size_t from,
                            size_t to) {
      return llvm::ArrayRef<OperandUse>(
          std::lower_bound(uses.begin(), uses.end(), OperandUse{from}),
          std::lower_bound(uses.begin(), uses.end(), OperandUse{to}));
    };
    for (const OperandUse& use : between(resident, moved.front().node, copy)) {
      if (!MayOverlap(use.operand->tensor, target)) continue;
      if (Writes(use.operand->access) ||
          Disturbs(between(moved, 0, use.node + 1), use)) {
        return false;
      }
    }
    return std::ranges::none_of(
        between(moved, copy + 1, nodes_.size() + 1),
        [&](const OperandUse& use) {
          return Writes(use.operand->access) ||
                 Disturbs(between(resident, copy + 1, use.node + 1), use);
        });
  }

  bool Disturbs(llvm::ArrayRef<OperandUse> earlier,
                const OperandUse& read) const {
    return std::ranges::any_of(earlier, [&](const OperandUse& use) {
      if (!Writes(use.operand->access) || CopiesOntoItself(nodes_[use.node])) {
        return false;
      }
      return use.node == read.node
                 ? ClobbersInput(nodes_[use.node], read.position)
                 : MayOverlap(use.operand->tensor, read.operand->tensor);
    });
  }

  const Graph& graph_;
  std::vector<Node>& nodes_;
  // By storage, in the order of the nodes.
  std::vector<std::vector<OperandUse>> uses_;
  std::vector<bool> is_input_;
  std::vector<bool> outlives_call_;
};

}  // namespace

Graph SplitOneHotSelects(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    std::vector<std::optional<OneHot>> found;
    found.reserve(entry.nodes.size());
    const MaskReader masks(graph, entry);
    for (const Node& node : entry.nodes) {
      found.push_back(IsPlainWhere(node) ? masks.Read(node.tensor(kCondition))
                                         : std::nullopt);
    }
    std::vector<Node> nodes;
    for (size_t i = 0; i < found.size(); ++i) {
      Node& node = entry.nodes[i];
      if (!found[i]) {
        nodes.push_back(std::move(node));
        continue;
      }
      const auto copy = [&](const Tensor& from, const Tensor& to) {
        nodes.push_back(
            {Op::kCopy, {}, {Read(from), Write(to)}, node.origin, node.stream});
      };
      const auto row = [&](size_t operand) {
        return Select(node.operands[operand].tensor, found[i]->axis,
                      found[i]->index);
      };
      copy(node.tensor(kIfFalse), node.tensor(kSelected));
      copy(row(kIfTrue), row(kSelected));
    }
    entry.nodes = std::move(nodes);
  }
  return graph;
}

Graph FoldStateUpdates(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    UpdateFolder(graph, entry).Run();
  }
  return graph;
}

}  // namespace memplan
