#include <optional>
#include <utility>

#include "planner/analysis/footprint.h"
#include "planner/analysis/use_lists.h"
#include "planner/ir/relocation.h"
#include "planner/transform/schedule/schedule.h"

namespace memplan {
namespace {

// Where the value that was given a storage of its own now lies.
struct Merged {
  StorageId storage{};
  uint32_t first_version = 0;

  void Redirect(Operand& operand) const {
    operand.tensor.storage = storage;
    operand.version += first_version;
  }
};

}  // namespace

Rewritten RunInPlace(Graph graph) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    const UseLists uses(graph, entry);
    std::vector<std::optional<Merged>> merged(graph.storages.size());
    for (const InPlaceAlias& step : FindInPlaceAliases(graph, entry, uses)) {
      const Node& node = entry.nodes[step.node];
      const Operand& dying = node.operands[step.operand];
      const Tensor result = node.operands[step.result].tensor;
      const Merged into{dying.tensor.storage, dying.version};
      std::optional<Relocation> relocation;
      if (!SameElements(result.layout(), dying.tensor.layout())) {
        relocation.emplace(result, dying.tensor);
      }
      for (const Use& use : uses.of(result.storage)) {
        Node& user = entry.nodes[use.node];
        Operand& operand = user.operands[use.operand];
        // A loop carries the whole of a storage, in whatever layout.
        if (relocation && user.op != Op::kLoop) {
          operand.tensor = *relocation->Apply(operand.tensor);
        }
        into.Redirect(operand);
      }
      merged[Index(result.storage)] = into;
      sites.push_back(node.origin);
    }
    for (Port& output : entry.outputs) {
      if (!output.operand.present()) continue;
      if (const auto& into = merged[Index(output.operand.tensor.storage)]) {
        into->Redirect(output.operand);
      }
    }
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
