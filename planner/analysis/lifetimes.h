// The one rule of lifetimes: a storage lives until the last use of any alias,
// on any stream, and for all of a loop whose edge it crosses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"
#include "planner/placement/problem.h"

namespace memplan {

// When one storage is used within one entry point.
struct Usage {
  std::optional<int64_t> first;
  size_t first_stream = 0;
  // By stream: one past the last use, or 0 for none.
  llvm::SmallVector<int64_t, 2> ends;
  int64_t widest_element_bytes = 1;

  void UseUntil(size_t stream, int64_t end) {
    if (ends.size() <= stream) ends.resize(stream + 1);
    ends[stream] = std::max(ends[stream], end);
  }
  int64_t end() const { return *std::ranges::max_element(ends); }
};

// Even without nodes, inputs and outputs need a moment to exist in.
inline int64_t Duration(const EntryPoint& entry) {
  return std::max<int64_t>(std::ssize(entry.nodes), 1);
}

// By storage. One that the entry point does not name has no `first`.
std::vector<Usage> FindUsages(const Graph& graph, const EntryPoint& entry);

// The inputs and outputs that the caller may read after the run.
std::vector<const Tensor*> KeptByCaller(const EntryPoint& entry);

// A graph's arena storages as a placement problem.
struct ArenaProblem {
  Problem problem;
  // One for each buffer.
  std::vector<StorageId> storages;
};

// Time counts nodes, entry point after entry point. Sizes are rounded up to
// `alignment`. Fails if the graph's sizes overflow.
llvm::Expected<ArenaProblem> FindLifetimes(const Graph& graph,
                                           int64_t alignment);

}  // namespace memplan
