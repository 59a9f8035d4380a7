#include "planner/import/pt2/reader.h"

#include <map>
#include <set>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/dynamic_axes.h"
#include "planner/import/pt2/call.h"
#include "planner/import/pt2/lower.h"

namespace memplan::pt2 {
namespace {

void BindInputs(ProgramImporter& importer) {
  const Program& program = importer.program();
  for (size_t i = 0; i < program.input_specs.size(); ++i) {
    const Argument& input = program.graph.inputs[i];
    const InputSpec::Kind kind = program.input_specs[i].kind;
    if (!input.is_tensor() || kind == InputSpec::Kind::kWeight) {
      continue;
    }
    const std::string name = program.value(input.value).name.str();
    const Tensor tensor = importer.AddLike(name, importer.Example(input.value));
    importer.Bind(input.value, tensor);
    if (kind == InputSpec::Kind::kUser) {
      importer.entry().inputs.push_back({name, Write(tensor)});
    } else {
      // A token is an empty tensor that orders operators with side effects.
      importer.Append(FillNode(tensor, 0));
    }
  }
}

Port OutputPort(const Argument& output, ProgramImporter& importer) {
  const size_t position = importer.entry().outputs.size();
  const std::string name = "output_" + std::to_string(position);
  switch (output.kind) {
    case Argument::Kind::kTensor:
      return {importer.program().value(output.value).name.str(),
              Read(importer.TensorOf(output.value))};
    case Argument::Kind::kNumber: {
      const Tensor tensor =
          importer.AddLike(name, {.dtype = output.number.dtype});
      Node fill = FillNode(tensor, output.number);
      fill.origin =
          importer.graph().AddOrigin({.name = name, .op = "constant"});
      importer.Append(std::move(fill));
      return {name, Read(tensor)};
    }
    case Argument::Kind::kNone:
      return {name, {}};
    default:
      if (output.run_number) return {name, Read(importer.TensorOf(output, {}))};
      Refuse("output {0} is not a tensor, None or a number; return a tensor",
             position);
  }
}

// The functional mutations all take effect at once, after the outputs are
// taken: whatever an earlier copy would overwrite is saved first.
void AppendWriteBacks(ProgramImporter& importer) {
  const Program& program = importer.program();
  std::vector<Node> copies;
  std::map<StorageId, std::vector<Tensor>> overwritten;
  const auto save_if_overwritten = [&](Tensor& x, OriginId origin) {
    if (llvm::any_of(overwritten[x.storage], [&](const Tensor& target) {
          return MayOverlap(x, target);
        })) {
      x = importer.Snapshot(x, origin);
    }
  };
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    const auto [kind, id] = program.output_specs[i];
    if (kind != OutputSpec::Kind::kMutation) continue;
    const Argument& output = program.graph.outputs[i];
    const std::string name = program.value(id).name.str();
    const Tensor& target = importer.TensorOf(id);
    std::optional<Tensor> source;
    if (output.is_tensor()) {
      source = Broadcast(importer.TensorOf(output.value), target.shape);
    }
    if (!source) Refuse("the new value of '{0}' does not have its shape", name);
    if (*source == target) continue;
    const OriginId origin =
        importer.graph().AddOrigin({.name = name, .op = "aten.copy_.default"});
    save_if_overwritten(*source, origin);
    copies.push_back({.op = Op::kCopy,
                      .operands = {Read(*source), Write(target)},
                      .origin = origin});
    if (const auto fault = SignatureFault(copies.back())) {
      Refuse("cannot write the new value of '{0}': {1}", name, *fault);
    }
    overwritten[target.storage].push_back(target);
  }
  if (copies.empty()) return;
  for (Port& port : importer.entry().outputs) {
    if (!port.operand.present()) continue;
    save_if_overwritten(port.operand.tensor, copies.front().origin);
  }
  for (Node& copy : copies) importer.Append(std::move(copy));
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
    if (!input.is_tensor()) continue;
    shapes.insert(program.value(input.value).example.shape);
  }
  size_t losses = 0;
  size_t gradients = 0;
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    const Argument& output = program.graph.outputs[i];
    if (program.output_specs[i].kind != OutputSpec::Kind::kUser ||
        !output.is_tensor()) {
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

// Gives a joint graph's parameters and gradients their roles.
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

Graph ReadGraph(const std::string& path, std::span<const DimBinding> dims) {
  const auto archive = std::make_shared<const Archive>(path);
  const Program program = ParseProgram(*archive, dims);
  ProgramImporter importer(program);
  BindWeights(archive, importer);
  BindInputs(importer);
  LowerNodes(program.graph, importer);
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    if (program.output_specs[i].kind != OutputSpec::Kind::kUser) continue;
    const Argument& output = program.graph.outputs[i];
    Port port = OutputPort(output, importer);
    if (output.is_tensor()) {
      importer.MarkOutput(port, importer.PaddingOf(output.value));
    }
    importer.entry().outputs.push_back(std::move(port));
  }
  AppendWriteBacks(importer);
  MarkTrainingRoles(importer);
  Graph graph = std::move(importer).Finish();
  HoldUntilWaits(graph.entry_points.front());
  graph.fingerprint = Fingerprint(program);
  graph.dims = program.dims;
  graph.saved_weights = ListSavedWeights(*archive, program);
  graph.training = program.names_gradients ||
                   HasBackwardOperator(program.graph) ||
                   ReturnsLossAndGradients(program);
  return graph;
}

}  // namespace
}  // namespace memplan::pt2

namespace memplan {

llvm::Expected<Graph> ReadPt2(const std::string& path,
                              std::span<const DimBinding> dims) {
  return CatchRefusal([&] { return pt2::ReadGraph(path, dims); });
}

}  // namespace memplan
