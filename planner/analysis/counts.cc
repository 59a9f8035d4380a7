#include "planner/analysis/counts.h"

#include <algorithm>

namespace memplan {

double CountFlops(const Graph& graph) {
  struct Region {
    double runs = 1;
    double first_arm = 0;
    double flops = 0;
  };
  std::vector<Region> open(1);
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      const Region inner = open.back();
      if (node.op == Op::kLoop) {
        open.push_back({.runs = static_cast<double>(
                            graph.variables[node.attributes.variable].count)});
      } else if (node.op == Op::kIf) {
        open.emplace_back();
      } else if (node.op == Op::kElse) {
        open.back() = {.first_arm = inner.flops};
      } else if (node.op == Op::kEnd) {
        open.pop_back();
        open.back().flops +=
            inner.runs * std::max(inner.first_arm, inner.flops);
      } else {
        open.back().flops += CountFlops(node);
      }
    }
  }
  return open.back().flops;
}

std::vector<int64_t> CountUses(const Graph& graph,
                               std::span<const StorageId> storages) {
  const auto saturate = [](__int128 count) {
    return static_cast<int64_t>(std::min(count, __int128{1} << 60));
  };
  std::vector<int64_t> by_storage(graph.storages.size());
  for (const EntryPoint& entry : graph.entry_points) {
    // How often a step runs, for each open region.
    std::vector<int64_t> runs = {1};
    for (const Node& node : entry.nodes) {
      if (node.op == Op::kEnd) runs.pop_back();
      for (const Operand& operand : node.operands) {
        if (!operand.present()) continue;
        int64_t& uses = by_storage[Index(operand.tensor.storage)];
        uses = saturate(__int128{uses} + runs.back());
      }
      if (node.op == Op::kIf) runs.push_back(runs.back());
      if (node.op == Op::kLoop) {
        const Variable& index = graph.variables[node.attributes.variable];
        runs.push_back(saturate(__int128{runs.back()} * index.count));
      }
    }
  }
  std::vector<int64_t> uses;
  uses.reserve(storages.size());
  for (const StorageId id : storages) uses.push_back(by_storage[Index(id)]);
  return uses;
}

}  // namespace memplan
