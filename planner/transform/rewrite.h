// What the transforms that save memory take and give.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// A transform with a cost acts only where more than `bytes` are live, as
// LiveBytes counts them. With 0 it does all that it can.
struct Goal {
  int64_t bytes = 0;
  int64_t alignment = 1;
};

// The graph may have storages that nothing uses any more.
struct Rewritten {
  Graph graph;
  // For each place that changed, the origin of one node there.
  std::vector<OriginId> sites;
};

// The storages that stand for others.
using Renaming = std::map<StorageId, StorageId>;

inline StorageId Renamed(const Renaming& renaming, StorageId id) {
  const auto found = renaming.find(id);
  return found == renaming.end() ? id : found->second;
}

inline void Rename(const Renaming& renaming, Operand& operand) {
  StorageId& id = operand.tensor.storage;
  if (operand.present()) id = Renamed(renaming, id);
}

// A new temporary with the role of storage `id`, and named after it.
inline Tensor AddRelatedTensor(Graph& graph, StorageId id, const char* suffix,
                               DType dtype, const Dims& shape) {
  Tensor x = graph.AddTensor(graph.storage(id).name + suffix, dtype, shape);
  graph.storage(x.storage).role = graph.storage(id).role;
  return x;
}

}  // namespace memplan
