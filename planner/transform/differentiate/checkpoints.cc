#include "planner/transform/differentiate/checkpoints.h"

#include <map>
#include <utility>

namespace memplan {
namespace {

constexpr const char* kRepeatSuffix = ".recomputed";

class Repeater {
 public:
  Repeater(Graph& graph, std::span<const Node> forward,
           const std::set<StorageId>& dropped)
      : graph_(graph) {
    for (const Node& node : forward) {
      for (const Operand& result : node.operands) {
        if (Writes(result.access) && dropped.contains(result.tensor.storage)) {
          makers_[result.tensor.storage] = &node;
        }
      }
    }
  }

  void Append(Node node) {
    for (Operand& operand : node.operands) {
      if (Reads(operand.access))
        operand.tensor.storage = Fetch(operand.tensor.storage);
    }
    nodes_.push_back(std::move(node));
  }

  std::vector<Node> Release() && { return std::move(nodes_); }

 private:
  StorageId Fetch(StorageId id) {
    const auto maker = makers_.find(id);
    if (maker == makers_.end()) return id;
    if (!copies_.contains(id)) Repeat(*maker->second);
    return copies_.at(id);
  }

  void Repeat(Node node) {
    for (Operand& result : node.operands) {
      if (!Writes(result.access)) continue;
      Storage copy = graph_.storage(result.tensor.storage);
      copy.name += kRepeatSuffix;
      result.tensor.storage = copies_[result.tensor.storage] =
          static_cast<StorageId>(graph_.storages.size());
      graph_.storages.push_back(std::move(copy));
    }
    Append(std::move(node));
  }

  Graph& graph_;
  std::map<StorageId, const Node*> makers_;
  std::map<StorageId, StorageId> copies_;
  std::vector<Node> nodes_;
};

}  // namespace

std::vector<Node> RepeatDropped(Graph& graph, std::span<const Node> forward,
                                const std::set<StorageId>& dropped,
                                std::vector<Node> backward) {
  Repeater repeater(graph, forward, dropped);
  for (Node& node : backward) repeater.Append(std::move(node));
  return std::move(repeater).Release();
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
