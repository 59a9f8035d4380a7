#include "planner/transform/state_updates.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace memplan {
namespace {

bool CopiesOntoItself(const Node& node) {
  return node.op == Op::kCopy &&
         node.operands[0].tensor.dtype == node.operands[1].tensor.dtype &&
         SameElements(node.operands[0].tensor, node.operands[1].tensor);
}

// One operand of a node, or an output, whose `node` is past the last.
struct Use {
  size_t node = 0;
  size_t position = 0;
  Operand* operand = nullptr;

  bool operator<(const Use& other) const { return node < other.node; }
};

class Folder {
 public:
  Folder(const std::vector<Storage>& storages, EntryPoint& entry)
      : storages_(storages),
        nodes_(entry.nodes),
        uses_(storages.size()),
        is_input_(storages.size()),
        outlives_call_(storages.size()) {
    for (size_t i = 0; i < storages.size(); ++i) {
      outlives_call_[i] = storages[i].space == Space::kState;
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
  // What precedes the last region or event is left alone: there, the order of
  // the list is not the order of execution.
  void Run() {
    size_t straight_from = nodes_.size();
    while (straight_from > 0 && !IsControl(nodes_[straight_from - 1].op)) {
      --straight_from;
    }
    const bool one_stream = std::ranges::all_of(
        nodes_, [](const Node& node) { return node.stream == 0; });
    for (size_t i = nodes_.size(); one_stream && i-- > straight_from;) {
      if (IsCandidate(nodes_[i]) &&
          UsesOf(nodes_[i].operands[0].tensor.storage).front().node >=
              straight_from) {
        TryFold(i);
      }
    }
    std::erase_if(nodes_, CopiesOntoItself);
  }

 private:
  std::vector<Use>& UsesOf(StorageId id) { return uses_[Index(id)]; }

  // A copy of a whole temporary to a lasting place with the same layout.
  bool IsCandidate(const Node& node) {
    if (node.op != Op::kCopy) return false;
    const Tensor& from = node.operands[0].tensor;
    const Tensor& to = node.operands[1].tensor;
    const Storage& temporary = storages_[Index(from.storage)];
    if (!outlives_call_[Index(to.storage)] ||
        temporary.space != Space::kArena || is_input_[Index(from.storage)] ||
        from.dtype != to.dtype || !from.terms.empty() || !to.terms.empty() ||
        !IsDense(from.layout()) ||
        Extent(from.layout()).size() != temporary.size_bytes() ||
        !SameElements(Moved(from, to), to)) {
      return false;
    }
    return std::ranges::all_of(UsesOf(from.storage), [&](const Use& use) {
      return ElementBytes(use.operand->tensor.dtype) == ElementBytes(to.dtype);
    });
  }

  // A view of the temporary, were the temporary to lie at `target`.
  static Tensor Moved(Tensor view, const Tensor& target) {
    view.storage = target.storage;
    view.offset += target.offset;
    return view;
  }

  // Moves the temporary, and moves it back if that changed a value.
  void TryFold(size_t copy) {
    const StorageId source = nodes_[copy].operands[0].tensor.storage;
    const Tensor target = nodes_[copy].operands[1].tensor;
    std::vector<Use>& moved = UsesOf(source);
    std::vector<Use>& resident = UsesOf(target.storage);
    for (const Use& use : moved) {
      use.operand->tensor = Moved(use.operand->tensor, target);
    }
    if (!KeepsValues(moved, resident, copy, target)) {
      for (const Use& use : moved) {
        use.operand->tensor.storage = source;
        use.operand->tensor.offset -= target.offset;
      }
      return;
    }
    std::vector<Use> merged;
    std::merge(resident.begin(), resident.end(), moved.begin(), moved.end(),
               std::back_inserter(merged));
    resident = std::move(merged);
    moved.clear();
  }

  // Up to the copy, the target's users must not see the temporary's writes;
  // after it, the temporary's users must not see the target's.
  bool KeepsValues(llvm::ArrayRef<Use> moved, llvm::ArrayRef<Use> resident,
                   size_t copy, const Tensor& target) const {
    const auto between = [](llvm::ArrayRef<Use> uses, size_t from, size_t to) {
      return llvm::ArrayRef<Use>(
          std::lower_bound(uses.begin(), uses.end(), Use{from}),
          std::lower_bound(uses.begin(), uses.end(), Use{to}));
    };
    for (const Use& use : between(resident, moved.front().node, copy)) {
      if (!MayOverlap(use.operand->tensor, target)) continue;
      if (Writes(use.operand->access) ||
          Disturbs(between(moved, 0, use.node + 1), use)) {
        return false;
      }
    }
    return std::ranges::none_of(
        between(moved, copy + 1, nodes_.size() + 1), [&](const Use& use) {
          return Writes(use.operand->access) ||
                 Disturbs(between(resident, copy + 1, use.node + 1), use);
        });
  }

  bool Disturbs(llvm::ArrayRef<Use> earlier, const Use& read) const {
    return std::ranges::any_of(earlier, [&](const Use& use) {
      if (!Writes(use.operand->access) || CopiesOntoItself(nodes_[use.node])) {
        return false;
      }
      return use.node == read.node
                 ? ClobbersInput(nodes_[use.node], read.position)
                 : MayOverlap(use.operand->tensor, read.operand->tensor);
    });
  }

  const std::vector<Storage>& storages_;
  std::vector<Node>& nodes_;
  // By storage, in the order of the nodes.
  std::vector<std::vector<Use>> uses_;
  std::vector<bool> is_input_;
  std::vector<bool> outlives_call_;
};

}  // namespace

Graph FoldStateUpdates(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    Folder(graph.storages, entry).Run();
  }
  return graph;
}

}  // namespace memplan
