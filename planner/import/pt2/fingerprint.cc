#include <algorithm>
#include <bit>

#include "planner/import/pt2/program.h"
#include "schema/digest.h"

namespace memplan::pt2 {
namespace {

void AddGraph(const SourceGraph& graph, Digest& digest);

void AddCount(size_t count, Digest& digest) {
  digest.AddNumber(static_cast<int64_t>(count));
}

void AddArgument(const Argument& argument, Digest& digest) {
  digest.AddNumber(static_cast<int64_t>(argument.kind));
  digest.AddNumber(Index(argument.value));
  digest.AddNumber(argument.number.is_real());
  digest.AddNumber(argument.number.is_real()
                       ? std::bit_cast<int64_t>(argument.number.real)
                       : argument.number.integer);
  digest.AddText(argument.text);
  AddCount(argument.items.size(), digest);
  for (const Argument& item : argument.items) AddArgument(item, digest);
  if (argument.graph) AddGraph(*argument.graph, digest);
}

void AddGraph(const SourceGraph& graph, Digest& digest) {
  AddCount(graph.inputs.size(), digest);
  for (const Argument& input : graph.inputs) AddArgument(input, digest);
  AddCount(graph.nodes.size(), digest);
  for (const SourceNode& node : graph.nodes) {
    digest.AddText(node.target);
    for (const auto& [name, argument] : node.arguments) {
      if (name == "device" || argument.kind == Argument::Kind::kDevice)
        continue;
      digest.AddText(name);
      AddArgument(argument, digest);
    }
    AddCount(node.results.size(), digest);
  }
  for (const Argument& output : graph.outputs) AddArgument(output, digest);
}

// A plan fixes the strides by which its inputs and weights are read. The stride
// of an axis with one element is arbitrary.
void AddStrides(const Tensor& x, Digest& digest) {
  for (size_t axis = 0; axis < std::min(x.rank(), x.strides.size()); ++axis) {
    if (x.shape[axis] > 1) digest.AddNumber(x.strides[axis]);
  }
}

}  // namespace

uint64_t Fingerprint(const Program& program) {
  Digest digest;
  AddGraph(program.graph, digest);
  for (const Value& value : program.values) {
    digest.AddNumber(static_cast<int64_t>(value.example.dtype));
    AddCount(value.example.rank(), digest);
    for (const int64_t extent : value.example.shape) digest.AddNumber(extent);
  }
  for (const Argument& input : program.graph.inputs) {
    if (input.kind != Argument::Kind::kTensor) continue;
    AddStrides(program.value(input.value).example, digest);
  }
  for (const InputSpec& spec : program.input_specs) {
    digest.AddNumber(static_cast<int64_t>(spec.kind));
  }
  for (const OutputSpec& spec : program.output_specs) {
    digest.AddNumber(static_cast<int64_t>(spec.kind));
    digest.AddNumber(Index(spec.target));
  }
  return digest.value();
}

}  // namespace memplan::pt2
