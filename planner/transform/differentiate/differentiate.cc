#include "planner/transform/differentiate/differentiate.h"

#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/formulas.h"
#include "planner/build/node_writer.h"
#include "planner/ops/gradients.h"
#include "planner/ops/ops.h"

namespace memplan {

Derivative Differentiate(Graph& graph, std::span<Node> forward,
                         std::span<const StorageId> variables, StorageId result,
                         StorageId seed) {
  Derivative derivative;
  Gradients grads(graph, derivative.nodes, variables);
  for (const Node& node : forward) grads.Follow(node);
  grads.Set(result, seed);
  for (Node& node : llvm::reverse(forward)) {
    const auto first_result = llvm::find_if(
        node.operands, [](const Operand& x) { return Writes(x.access); });
    const std::optional<Tensor> g = grads.Of(first_result->tensor);
    if (!g) continue;
    const Origin origin = graph.origins[Index(node.origin)];
    grads.out().set_origin(graph.AddOrigin(
        {origin.name + ".backward", origin.op + "_backward", origin.module}));
    const auto rule = RulesOf(node.op).gradient;
    Require(rule != nullptr);
    rule(node, *g, grads);
  }
  for (const StorageId variable : variables) {
    derivative.gradients[variable] = grads.Of({variable}).value().storage;
  }
  return derivative;
}

}  // namespace memplan
