#include "planner/transform/differentiate/checkpoints.h"

#include <map>
#include <set>
#include <utility>

namespace memplan {
namespace {

constexpr const char* kRepeatSuffix = ".recomputed";

struct Repeater {
  Graph& graph;
  // Of the dropped storages: the forward nodes that write each, in order.
  std::map<StorageId, std::vector<const Node*>> makers;
  std::map<StorageId, StorageId> copies;
  std::set<const Node*> repeated;
  std::vector<Node> nodes;

  StorageId CopyOf(StorageId id) {
    const auto [copy, is_new] =
        copies.try_emplace(id, static_cast<StorageId>(graph.storages.size()));
    if (is_new) {
      graph.storages.push_back(Storage(graph.storage(id)));
      graph.storages.back().name += kRepeatSuffix;
    }
    return copy->second;
  }

  // Repeats the makers of a storage that precede `reader`, or all if it is
  // null.
  void Remake(StorageId id, const Node* reader) {
    for (const Node* maker : makers.at(id)) {
      if (reader != nullptr && maker >= reader) return;
      if (!repeated.insert(maker).second) continue;
      Node node = *maker;
      for (Operand& result : node.operands) {
        if (result.access == Access::kWrite)
          result.tensor.storage = CopyOf(result.tensor.storage);
      }
      Append(std::move(node), maker);
    }
  }

  void Append(Node node, const Node* original = nullptr) {
    for (Operand& operand : node.operands) {
      StorageId& id = operand.tensor.storage;
      if (!Reads(operand.access) || !makers.contains(id)) continue;
      Remake(id, original);
      id = CopyOf(id);
    }
    nodes.push_back(std::move(node));
  }
};

}  // namespace

std::vector<Node> RepeatDropped(Graph& graph, std::span<const Node> forward,
                                std::span<const Node* const> dropped,
                                std::vector<Node> backward) {
  Repeater repeater{graph};
  for (const Node* node : dropped) {
    for (const Operand& result : node->operands) {
      if (Writes(result.access))
        repeater.makers[result.tensor.storage].push_back(node);
    }
  }
  const std::set<const Node*> is_dropped(dropped.begin(), dropped.end());
  // A step cannot be repeated without the region that it lies in.
  int depth = 0;
  for (const Node& node : forward) {
    if (OpensRegion(node.op)) ++depth;
    if (node.op == Op::kEnd) --depth;
    for (const Operand& result : node.operands) {
      if (Writes(result.access) && (depth > 0 || !is_dropped.contains(&node)))
        repeater.makers.erase(result.tensor.storage);
    }
  }
  for (Node& node : backward) repeater.Append(std::move(node));
  return std::move(repeater.nodes);
}

std::vector<OriginId> RepeatedSites(const Graph& graph) {
  std::set<OriginId> sites;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      for (const Operand& result : node.operands) {
        if (Writes(result.access) && graph.storage(result.tensor.storage)
                                         .name.ends_with(kRepeatSuffix)) {
          sites.insert(node.origin);
        }
      }
    }
  }
  return {sites.begin(), sites.end()};
}

}  // namespace memplan
