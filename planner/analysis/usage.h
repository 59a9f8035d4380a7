// The one rule of lifetimes: a storage lives until the last use of any alias,
// on any stream, and for all of a loop whose edge it crosses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "planner/ir/graph.h"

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

// Whether the caller may read an input after the run.
inline bool CallerKeeps(const Port& input) {
  return Reads(input.operand.access) || input.policy != InputPolicy::kOverwrite;
}

}  // namespace memplan
