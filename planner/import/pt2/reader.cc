#include "planner/import/pt2/reader.h"

#include <map>
#include <new>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/open_axes.h"
#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/gradients.h"
#include "planner/import/pt2/lower.h"
#include "planner/import/pt2/saved_weights.h"
#include "planner/import/pt2/waits.h"
#include "planner/import/pt2/weights.h"

namespace memplan::pt2 {
namespace {

void BindInputs(Builder& builder) {
  const Program& program = builder.program();
  for (size_t i = 0; i < program.input_specs.size(); ++i) {
    const Argument& input = program.graph.inputs[i];
    const InputSpec::Kind kind = program.input_specs[i].kind;
    if (input.kind != Argument::Kind::kTensor ||
        kind == InputSpec::Kind::kWeight) {
      continue;
    }
    const std::string name = program.value(input.value).name.str();
    const Tensor tensor = builder.AddLike(name, builder.Example(input.value));
    builder.Bind(input.value, tensor);
    if (kind == InputSpec::Kind::kUser) {
      builder.entry().inputs.push_back({name, Write(tensor)});
    } else {
      // A token is an empty tensor that orders operators with side effects.
      builder.Append(FillNode(tensor, 0));
    }
  }
}

Port OutputPort(const Argument& output, Builder& builder) {
  const size_t position = builder.entry().outputs.size();
  const std::string name = "output_" + std::to_string(position);
  switch (output.kind) {
    case Argument::Kind::kTensor:
      return {builder.program().value(output.value).name.str(),
              Read(builder.TensorOf(output.value))};
    case Argument::Kind::kNumber: {
      const Tensor tensor =
          builder.AddLike(name, {.dtype = output.number.dtype});
      Node fill = FillNode(tensor, output.number);
      fill.origin = builder.graph().AddOrigin({.name = name, .op = "constant"});
      builder.Append(std::move(fill));
      return {name, Read(tensor)};
    }
    case Argument::Kind::kNone:
      return {name, {}};
    default:
      if (output.run_number) return {name, Read(builder.TensorOf(output, {}))};
      Refuse("output {0} is not a tensor, None or a number; return a tensor",
             position);
  }
}

// The functional mutations all take effect at once, after the outputs are
// taken: whatever an earlier copy would overwrite is saved first.
void AppendWriteBacks(Builder& builder) {
  const Program& program = builder.program();
  std::vector<Node> copies;
  std::map<StorageId, std::vector<Tensor>> overwritten;
  const auto save_if_overwritten = [&](Tensor& x, OriginId origin) {
    if (llvm::any_of(overwritten[x.storage], [&](const Tensor& target) {
          return MayOverlap(x, target);
        })) {
      x = builder.Snapshot(x, origin);
    }
  };
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    const auto [kind, id] = program.output_specs[i];
    if (kind != OutputSpec::Kind::kMutation) continue;
    const Argument& output = program.graph.outputs[i];
    const std::string name = program.value(id).name.str();
    const Tensor& target = builder.TensorOf(id);
    std::optional<Tensor> source;
    if (output.kind == Argument::Kind::kTensor) {
      source = Broadcast(builder.TensorOf(output.value), target.shape);
    }
    if (!source) Refuse("the new value of '{0}' does not have its shape", name);
    if (*source == target) continue;
    const OriginId origin =
        builder.graph().AddOrigin({.name = name, .op = "aten.copy_.default"});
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
  for (Port& port : builder.entry().outputs) {
    if (!port.operand.present()) continue;
    save_if_overwritten(port.operand.tensor, copies.front().origin);
  }
  for (Node& copy : copies) builder.Append(std::move(copy));
}

Graph ReadGraph(const std::string& path, std::span<const DimBinding> dims) {
  const auto archive = std::make_shared<const Archive>(path);
  const Program program = ParseProgram(*archive, dims);
  Builder builder(program);
  BindWeights(archive, builder);
  BindInputs(builder);
  LowerNodes(program.graph, builder);
  for (size_t i = 0; i < program.output_specs.size(); ++i) {
    if (program.output_specs[i].kind != OutputSpec::Kind::kUser) continue;
    Port port = OutputPort(program.graph.outputs[i], builder);
    builder.entry().outputs.push_back(std::move(port));
  }
  AppendWriteBacks(builder);
  MarkTrainingRoles(builder);
  Graph graph = std::move(builder).Finish();
  HoldUntilWaits(graph.entry_points.front());
  graph.fingerprint = Fingerprint(program);
  graph.dims = program.dims;
  graph.saved_weights = ListSavedWeights(*archive, program);
  graph.training = ComputesGradients(program);
  return graph;
}

}  // namespace
}  // namespace memplan::pt2

namespace memplan {

llvm::Expected<Graph> ReadPt2(const std::string& path,
                              std::span<const DimBinding> dims) {
  try {
    return pt2::ReadGraph(path, dims);
  } catch (const UnboundRefusal& refusal) {
    return refusal.ToError();
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory while reading the graph");
  }
}

}  // namespace memplan
