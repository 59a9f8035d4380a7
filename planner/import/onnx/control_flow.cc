#include "planner/import/onnx/control_flow.h"

#include <algorithm>

namespace memplan::onnx {

Tensor AsScalar(const OnnxValue& value, DType dtype, const char* what) {
  if (value.items || value.type != dtype || ElementCount(value.shape) != 1) {
    Refuse("its {0} is {1}, not one {2}", what, Describe(value),
           std::string(DTypeName(dtype)));
  }
  return *Reshape(value.tensor, {});
}

bool HaveSameForm(const OnnxValue& a, const OnnxValue& b) {
  return !a.items && !b.items && a.type == b.type && a.shape == b.shape;
}

Region::Region(OnnxCall& call, Lowerer& lowerer)
    : RegionBuilder(lowerer.importer(), call.site().origin),
      call_(call),
      lowerer_(lowerer),
      importer_(lowerer.importer()),
      nodes_(importer_.entry().nodes) {}

const BoundAttribute& Region::FindBody(const char* attribute) const {
  const BoundAttributes& attributes = call_.site().attributes;
  const auto found = attributes.find(attribute);
  if (found == attributes.end() ||
      found->second.attribute->graphs.size() != 1) {
    Refuse("it has no graph '{0}'", attribute);
  }
  return found->second;
}

OnnxValues Region::LowerBody(const char* attribute, const OnnxValues& inputs,
                             size_t output_count) {
  const BoundAttribute& body = FindBody(attribute);
  const SourceGraph& graph = body.attribute->graphs.front();
  if (graph.inputs.size() != inputs.size() ||
      graph.outputs.size() != output_count) {
    Refuse("'{0}' has {1} inputs and {2} outputs instead of {3} and {4}",
           attribute, graph.inputs.size(), graph.outputs.size(), inputs.size(),
           output_count);
  }
  Scope scope(graph, *body.scope);
  for (size_t i = 0; i < inputs.size(); ++i) {
    scope.Bind(graph.inputs[i].name, inputs[i]);
  }
  return lowerer_.LowerGraph(scope);
}

std::vector<Node> Region::TakeStepsFrom(size_t begin) {
  const auto first = nodes_.begin() + static_cast<ptrdiff_t>(begin);
  std::vector<Node> steps(std::make_move_iterator(first),
                          std::make_move_iterator(nodes_.end()));
  nodes_.erase(first, nodes_.end());
  return steps;
}

std::optional<bool> Region::KnownTruth(const Tensor& condition) {
  if (!importer_.constants().IsConstant(condition)) return {};
  return importer_.constants().Numbers(condition).front().integer != 0;
}

void Region::EmitOpaque(std::vector<Operand> operands) {
  nodes_.push_back(OpaqueStep(call_, std::move(operands), origin()));
}

void Region::Append(std::vector<Node> steps) {
  std::ranges::move(steps, std::back_inserter(nodes_));
}

}  // namespace memplan::onnx
