#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// For each of `storages`, how many operands of steps name it. One in a loop
// counts once an iteration, and both arms of a branch count. At most 2^60.
std::vector<int64_t> CountUses(const Graph& graph,
                               std::span<const StorageId> storages);

}  // namespace memplan
