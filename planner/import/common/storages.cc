#include "planner/import/common/storages.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringMap.h"
#include "planner/ir/refusal.h"
#include "schema/limits.h"

namespace memplan {
namespace {

void ForEachTensor(EntryPoint& entry, llvm::function_ref<void(Tensor&)> visit) {
  const auto visit_operand = [&](Operand& operand) {
    if (operand.present()) visit(operand.tensor);
  };
  for (Port& port : entry.inputs) visit_operand(port.operand);
  for (Node& node : entry.nodes) {
    std::ranges::for_each(node.operands, visit_operand);
  }
  for (Port& port : entry.outputs) visit_operand(port.operand);
}

void DropUnused(Graph& graph) {
  std::vector<std::optional<StorageId>> renumbered(graph.storages.size());
  std::vector<Storage> kept;
  ForEachTensor(graph.entry_points.front(), [&](Tensor& tensor) {
    std::optional<StorageId>& id = renumbered[Index(tensor.storage)];
    if (!id) {
      id = static_cast<StorageId>(kept.size());
      kept.push_back(std::move(graph.storage(tensor.storage)));
    }
    tensor.storage = *id;
  });
  graph.storages = std::move(kept);
}

// Subgraphs reuse their parent's names. Weights choose first, since theirs are
// the keys of the weights file.
void MakeNamesDistinct(std::vector<Storage>& storages) {
  llvm::StringMap<int> uses;
  for (const bool arena : {false, true}) {
    for (Storage& storage : storages) {
      if ((storage.space == Space::kArena) != arena) continue;
      while (const int earlier = uses[storage.name]++) {
        storage.name += "." + std::to_string(earlier);
      }
    }
  }
}

}  // namespace

void TidyStorages(Graph& graph) {
  DropUnused(graph);
  MakeNamesDistinct(graph.storages);
  int64_t total_bytes = 0;
  for (const Storage& storage : graph.storages) {
    total_bytes += storage.size_bytes();
    if (total_bytes > kMaxBytes) {
      Refuse("the total size of its tensors overflows at '{0}'", storage.name);
    }
  }
}

}  // namespace memplan
