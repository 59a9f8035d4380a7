#include "planner/analysis/flops.h"

#include <algorithm>
#include <vector>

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

}  // namespace memplan
