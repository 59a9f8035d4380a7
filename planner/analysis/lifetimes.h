#pragma once

#include <cstdint>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"
#include "planner/placement/problem.h"

namespace memplan {

// A graph's arena storages as a placement problem.
struct ArenaProblem {
  Problem problem;
  // One for each buffer.
  std::vector<StorageId> storages;
};

// A storage lives until the last use of any alias, on any stream. Time counts
// nodes, entry point after entry point. Sizes are rounded up to `alignment`.
// Fails if the graph's sizes overflow.
llvm::Expected<ArenaProblem> FindLifetimes(const Graph& graph,
                                           int64_t alignment);

}  // namespace memplan
