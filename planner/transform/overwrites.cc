#include "planner/transform/overwrites.h"

#include <map>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/use_lists.h"

namespace memplan {
namespace {

// Whether the operand replaces all of an earlier value that only nodes can see.
bool ReplacesAValue(const Graph& graph, const UseLists& uses, uint32_t position,
                    const Operand& operand) {
  const StorageId id = operand.tensor.storage;
  return operand.access == Access::kWrite &&
         graph.storage(id).space == Space::kArena && !uses.IsInput(id) &&
         !uses.MayAlias(id) && uses.of(id).front().node < position &&
         CoversStorage(graph, operand.tensor);
}

void SplitOverwritesIn(EntryPoint& entry, Graph& graph) {
  const UseLists uses(graph, entry);
  std::map<StorageId, StorageId> latest;
  const auto rename = [&](Operand& operand) {
    const auto found = latest.find(operand.tensor.storage);
    if (operand.present() && found != latest.end()) {
      operand.tensor.storage = found->second;
    }
  };
  size_t depth = 0;
  for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
    Node& node = entry.nodes[i];
    if (OpensRegion(node.op)) ++depth;
    if (node.op == Op::kEnd) --depth;
    // In a region, the old value is still there if the node does not run.
    const auto result = llvm::find_if(node.operands, [&](const Operand& x) {
      return depth == 0 && !HasEffects(node.op) &&
             ReplacesAValue(graph, uses, i, x);
    });
    const bool splits = result != node.operands.end();
    const StorageId id = splits ? result->tensor.storage : StorageId{};
    llvm::for_each(node.operands, rename);
    if (!splits) continue;
    result->tensor.storage = latest[id] =
        static_cast<StorageId>(graph.storages.size());
    graph.storages.push_back(Storage(graph.storage(id)));
  }
  for (Port& output : entry.outputs) rename(output.operand);
}

}  // namespace

Graph SplitOverwrites(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) SplitOverwritesIn(entry, graph);
  return graph;
}

}  // namespace memplan
