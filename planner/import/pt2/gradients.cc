#include "planner/import/pt2/gradients.h"

#include <algorithm>
#include <set>

#include "llvm/ADT/STLExtras.h"

namespace memplan::pt2 {
namespace {

bool IsTensorArgument(const Argument& argument) {
  return argument.kind == Argument::Kind::kTensor;
}

bool HasBackwardOperator(const SourceGraph& graph) {
  return llvm::any_of(graph.nodes, [](const SourceNode& node) {
    return (node.space == "aten" && node.name.contains("_backward")) ||
           llvm::any_of(node.arguments, [](const NamedArgument& named) {
             return named.argument.graph &&
                    HasBackwardOperator(*named.argument.graph);
           });
  });
}

// Decomposing to Core ATen can leave no other trace of a backward pass.
bool ReturnsLossAndGradients(const Program& program) {
  std::set<Dims> shapes;
  for (const Argument& input : program.graph.inputs) {
    if (!IsTensorArgument(input)) continue;
    shapes.insert(program.value(input.value).example.shape);
  }
  size_t losses = 0;
  size_t gradients = 0;
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    const Argument& output = program.graph.outputs[i];
    if (program.output_specs[i].kind != OutputSpec::Kind::kUser ||
        !IsTensorArgument(output)) {
      continue;
    }
    const Tensor& y = program.value(output.value).example;
    if (!IsFloat(y.dtype) || (y.rank() > 0 && !shapes.contains(y.shape))) {
      return false;
    }
    ++(y.rank() == 0 ? losses : gradients);
  }
  return losses > 0 && gradients > 1;
}

}  // namespace

bool ComputesGradients(const Program& program) {
  return program.names_gradients || HasBackwardOperator(program.graph) ||
         ReturnsLossAndGradients(program);
}

void MarkTrainingRoles(ProgramImporter& importer) {
  const Program& program = importer.program();
  if (!program.names_gradients) return;
  const auto storage_of = [&](ValueId id) -> Storage& {
    return importer.graph().storage(importer.TensorOf(id).storage);
  };
  for (const ValueId id : program.parameters) {
    if (program.value(id).used) storage_of(id).role = BufferRole::kParameter;
  }
  for (const ValueId id : program.gradients) {
    Storage& storage = storage_of(id);
    if (storage.space == Space::kArena) storage.role = BufferRole::kGradient;
  }
}

std::optional<Tensor> WantedGradient(AtenCall& call, size_t position) {
  const std::vector<Argument>& outputs = call.node().outputs;
  const Dims mask = call.Ints("output_mask");
  Require(position < mask.size() && outputs.size() == mask.size());
  if (!IsTensorArgument(outputs[position])) return {};
  const Tensor result = call.Result(std::count_if(
      outputs.begin(), outputs.begin() + static_cast<ptrdiff_t>(position),
      IsTensorArgument));
  if (mask[position] != 0) return result;
  // Tracing gives some operators a result that their kernels leave undefined.
  call.Fill(result, 0);
  return {};
}

}  // namespace memplan::pt2
