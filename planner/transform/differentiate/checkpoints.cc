#include "planner/transform/differentiate/checkpoints.h"

#include <map>
#include <set>
#include <utility>

namespace memplan {
namespace {

constexpr const char* kRepeatSuffix = ".recomputed";

struct Repeater {
  Graph& graph;
  // Of the dropped storages: the forward node that writes each, and its copy.
  std::map<StorageId, const Node*> makers;
  std::map<StorageId, StorageId> copies;
  std::vector<Node> nodes;

  void Append(Node node) {
    for (Operand& operand : node.operands) {
      StorageId& id = operand.tensor.storage;
      if (!Reads(operand.access) || !makers.contains(id)) continue;
      if (!copies.contains(id)) Repeat(*makers[id]);
      id = copies.at(id);
    }
    nodes.push_back(std::move(node));
  }

  void Repeat(Node node) {
    for (Operand& result : node.operands) {
      if (!Writes(result.access)) continue;
      Storage copy = graph.storage(result.tensor.storage);
      copy.name += kRepeatSuffix;
      result.tensor.storage = copies[result.tensor.storage] =
          static_cast<StorageId>(graph.storages.size());
      graph.storages.push_back(std::move(copy));
    }
    Append(std::move(node));
  }
};

}  // namespace

std::vector<Node> RepeatDropped(Graph& graph,
                                std::span<const Node* const> dropped,
                                std::vector<Node> backward) {
  Repeater repeater{graph};
  for (const Node* node : dropped) {
    for (const Operand& result : node->operands) {
      if (Writes(result.access)) repeater.makers[result.tensor.storage] = node;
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
