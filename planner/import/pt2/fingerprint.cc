#include <algorithm>
#include <bit>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/pt2/program.h"
#include "schema/support/digest.h"

namespace memplan::pt2 {
namespace {

void AddGraph(const SourceGraph& graph, bool numbers, Digest& digest);

// Run-time numbers count only if `numbers`: most serve assertions, which never
// do, so that the plans of earlier releases still match their models.
void AddArgument(const Argument& argument, bool numbers, Digest& digest) {
  digest.AddNumber(static_cast<int64_t>(argument.kind));
  digest.AddNumber(Index(argument.value));
  digest.AddNumber(argument.number.is_real());
  digest.AddNumber(argument.number.is_real()
                       ? std::bit_cast<int64_t>(argument.number.real)
                       : argument.number.integer);
  digest.AddText(argument.text);
  if (numbers && argument.run_number) {
    digest.AddNumber(Index(*argument.run_number));
  }
  digest.AddNumber(std::ssize(argument.items));
  for (const Argument& item : argument.items)
    AddArgument(item, numbers, digest);
  if (argument.graph) AddGraph(*argument.graph, numbers, digest);
}

void AddGraph(const SourceGraph& graph, bool numbers, Digest& digest) {
  digest.AddNumber(std::ssize(graph.inputs));
  for (const Argument& input : graph.inputs)
    AddArgument(input, numbers, digest);
  const auto counts = [&](const SourceNode& node) {
    return !node.asserts && (numbers || !node.computes_number);
  };
  digest.AddNumber(std::ranges::count_if(graph.nodes, counts));
  for (const SourceNode& node : graph.nodes) {
    if (!counts(node)) continue;
    digest.AddText(node.target);
    for (const auto& [name, argument] : node.arguments) {
      if (name == "device" || argument.kind == Argument::Kind::kDevice)
        continue;
      digest.AddText(name);
      AddArgument(argument, numbers, digest);
    }
    digest.AddNumber(std::ssize(node.results));
  }
  for (const Argument& output : graph.outputs)
    AddArgument(output, numbers, digest);
}

}  // namespace

uint64_t Fingerprint(const Program& program) {
  Digest digest;
  AddGraph(program.graph, program.needs_numbers, digest);
  for (const SourceValue& value : program.values) {
    digest.AddNumber(static_cast<int64_t>(value.example.dtype));
    digest.AddNumber(std::ssize(value.example.shape));
    for (const int64_t extent : value.example.shape) digest.AddNumber(extent);
  }
  // A plan fixes the strides by which its inputs and weights are read. The
  // stride of an axis with one element is arbitrary.
  for (const Argument& input : program.graph.inputs) {
    if (!input.is_tensor()) continue;
    const Tensor& x = program.value(input.value).example;
    for (const auto& [extent, stride] : llvm::zip(x.shape, x.strides)) {
      if (extent > 1) digest.AddNumber(stride);
    }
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
