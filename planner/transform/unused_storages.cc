#include "planner/transform/unused_storages.h"

#include <utility>

#include "planner/ir/visit.h"

namespace memplan {
namespace {

bool IsTie(const Storage& storage) {
  return storage.space == Space::kWeight && storage.size_bytes() == 0 &&
         !storage.has_contents();
}

}  // namespace

void TieToWeights(const std::string& fact, Graph& graph) {
  graph.AddTensor(fact, DType::kU8, {0}, Space::kWeight);
}

Graph DropUnusedStorages(Graph graph) {
  std::vector<bool> used(graph.storages.size());
  ForEachTensor(graph, [&](Tensor& x) { used[Index(x.storage)] = true; });

  std::vector<StorageId> renamed(used.size());
  std::vector<Storage> kept;
  for (size_t i = 0; i < used.size(); ++i) {
    if (!used[i] && !IsTie(graph.storages[i])) continue;
    renamed[i] = static_cast<StorageId>(kept.size());
    kept.push_back(std::move(graph.storages[i]));
  }
  graph.storages = std::move(kept);
  ForEachTensor(graph,
                [&](Tensor& x) { x.storage = renamed[Index(x.storage)]; });
  return graph;
}

}  // namespace memplan
