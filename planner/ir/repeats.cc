#include "planner/ir/repeats.h"

namespace memplan {

constexpr const char* kRepeatMarkName = "repeat";

Attributes RepeatMark(VariableId round, int64_t name_step) {
  return {
      .groups = name_step, .variable = Index(round), .kernel = kRepeatMarkName};
}

std::optional<Repeat> FindRepeat(const Graph& graph) {
  if (graph.entry_points.empty()) return std::nullopt;
  std::optional<Repeat> repeat;
  const std::vector<Node>& nodes = graph.entry_points[0].nodes;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Attributes& mark = nodes[i].attributes;
    if (nodes[i].op != Op::kRecord || mark.kernel != kRepeatMarkName) continue;
    repeat = {repeat ? repeat->begin : i, i, VariableId{mark.variable},
              graph.variables[mark.variable].count, mark.groups};
  }
  return repeat;
}

}  // namespace memplan
