// How much arithmetic a graph does, and how often it uses each storage.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ops/ops.h"

namespace memplan {

// Of one call of each entry point, with loops multiplied out and the dearer arm
// of each branch taken.
double CountFlops(const Graph& graph);

// For each of `storages`, how many operands of steps name it. One in a loop
// counts once an iteration, and both arms of a branch count. At most 2^60.
std::vector<int64_t> CountUses(const Graph& graph,
                               std::span<const StorageId> storages);

}  // namespace memplan
