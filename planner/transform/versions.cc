#include "planner/transform/versions.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/ordering.h"
#include "planner/analysis/use_lists.h"
#include "planner/transform/rewrite.h"

namespace memplan {
namespace {

// For each node that opens a region, the storages written anywhere inside.
std::map<size_t, std::set<StorageId>> WrittenInRegions(
    const std::vector<Node>& nodes) {
  std::map<size_t, std::set<StorageId>> written;
  std::vector<std::set<StorageId>*> open;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Op op = nodes[i].op;
    if (OpensRegion(op)) open.push_back(&written[i]);
    if (op == Op::kEnd) open.pop_back();
    if (IsControl(op)) continue;
    for (const Operand& operand : nodes[i].operands) {
      if (!Writes(operand.access)) continue;
      for (auto* region : open) region->insert(operand.tensor.storage);
    }
  }
  return written;
}

class Numbering {
 public:
  explicit Numbering(const std::vector<Storage>& storages)
      : storages_(storages) {
    for (const Storage& storage : storages) {
      versions_.push_back(storage.space == Space::kArena ? 0 : 1);
    }
  }

  void Number(EntryPoint& entry) {
    for (Port& input : entry.inputs) {
      input.operand.version = 0;
      VersionOf(input.operand.tensor.storage) = 1;
    }
    const auto written = WrittenInRegions(entry.nodes);
    for (size_t i = 0; i < entry.nodes.size(); ++i) {
      Node& node = entry.nodes[i];
      if (node.op == Op::kLoop) node.operands = Carried(written.at(i));
      NumberOperands(node.operands);
      if (node.op == Op::kLoop) other_arms_.emplace_back();
      if (node.op == Op::kIf) OpenIf(written.at(i));
      if (node.op == Op::kElse) SwitchArms();
      if (node.op == Op::kEnd) Close();
    }
    for (Port& output : entry.outputs) Stamp(output.operand);
  }

 private:
  uint32_t& VersionOf(StorageId id) { return versions_[Index(id)]; }

  void Stamp(Operand& operand) {
    if (operand.present()) operand.version = VersionOf(operand.tensor.storage);
  }

  void NumberOperands(std::vector<Operand>& operands) {
    for (Operand& operand : operands) Stamp(operand);
    for (const Operand& operand : operands) {
      if (Writes(operand.access)) {
        VersionOf(operand.tensor.storage) = operand.version + 1;
      }
    }
  }

  std::vector<Operand> Carried(const std::set<StorageId>& written) {
    std::vector<Operand> carried;
    for (const StorageId id : written) {
      if (VersionOf(id) == 0) continue;
      const Storage& storage = storages_[Index(id)];
      carried.push_back(Update({id, storage.dtype, storage.shape,
                                ContiguousStrides(storage.shape)}));
    }
    return carried;
  }

  void OpenIf(const std::set<StorageId>& written) {
    other_arms_.emplace_back();
    for (const StorageId id : written) other_arms_.back()[id] = VersionOf(id);
  }

  void SwitchArms() {
    for (auto& [id, version] : other_arms_.back()) {
      std::swap(version, VersionOf(id));
    }
  }

  void Close() {
    for (const auto& [id, version] : other_arms_.back()) {
      VersionOf(id) = std::max(VersionOf(id), version);
    }
    other_arms_.pop_back();
  }

  const std::vector<Storage>& storages_;
  std::vector<uint32_t> versions_;
  // For each open region, the versions along the way that is not being walked.
  std::vector<std::map<StorageId, uint32_t>> other_arms_;
};

// Whether the operand replaces all of an earlier value that only nodes can see.
bool ReplacesAValue(const Graph& graph, const UseLists& uses, uint32_t position,
                    const Operand& operand) {
  const StorageId id = operand.tensor.storage;
  return operand.access == Access::kWrite &&
         graph.storage(id).space == Space::kArena && !uses.IsInput(id) &&
         !uses.MayAlias(id) && uses.of(id).front().node < position &&
         CoversStorage(graph, operand.tensor);
}

}  // namespace

Graph NumberVersions(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    Numbering(graph.storages).Number(entry);
  }
  return graph;
}

Graph ForgetVersions(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    for (Node& node : entry.nodes) {
      if (node.op == Op::kLoop) node.operands.clear();
      for (Operand& operand : node.operands) operand.version = 0;
    }
    for (Port& output : entry.outputs) output.operand.version = 0;
  }
  return graph;
}

Graph SplitOverwrites(Graph graph) {
  for (EntryPoint& entry : graph.entry_points) {
    const UseLists uses(graph, entry);
    const std::vector<Nesting> nesting = FindNesting(entry.nodes);
    Renaming latest;
    for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
      Node& node = entry.nodes[i];
      // In a region, the old value is still there if the node does not run.
      const auto result = llvm::find_if(node.operands, [&](const Operand& x) {
        return !nesting[i].opener && !HasEffects(node.op) &&
               ReplacesAValue(graph, uses, i, x);
      });
      const bool splits = result != node.operands.end();
      const StorageId id = splits ? result->tensor.storage : StorageId{};
      for (Operand& operand : node.operands) Rename(latest, operand);
      if (!splits) continue;
      result->tensor.storage = latest[id] =
          static_cast<StorageId>(graph.storages.size());
      graph.storages.push_back(Storage(graph.storage(id)));
    }
    for (Port& output : entry.outputs) Rename(latest, output.operand);
  }
  return graph;
}

}  // namespace memplan
