#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Of every operand that is present, in ports and in nodes.
inline void ForEachTensor(Graph& graph,
                          llvm::function_ref<void(Tensor&)> visit) {
  const auto offer = [&](Operand& operand) {
    if (operand.present()) visit(operand.tensor);
  };
  for (EntryPoint& entry : graph.entry_points) {
    for (Port& input : entry.inputs) offer(input.operand);
    for (Node& node : entry.nodes) {
      for (Operand& operand : node.operands) offer(operand);
    }
    for (Port& output : entry.outputs) offer(output.operand);
  }
}

}  // namespace memplan
