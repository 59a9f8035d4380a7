#include "planner/import/onnx/model.h"
#include "planner/import/onnx/type.h"
#include "planner/ir/refusal.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

int64_t SavedBytes(const SourceTensor& tensor) {
  const std::optional<int64_t> count = CheckedElementCount(tensor.shape);
  try {
    const Type type = Type::FromCode(tensor.type_code);
    if (!count) return 0;
    // As many as the pads of a tensor of the highest rank.
    if (type == DType::kI64 && tensor.shape.size() <= 1 &&
        *count <= 2 * static_cast<int64_t>(kMaxRank)) {
      return 0;
    }
    return static_cast<int64_t>(std::min<__int128>(
        (__int128{*count} * type.bits() + 7) / 8, kMaxBytes));
  } catch (const Refusal&) {
    // An unused tensor may be of any type.
    return tensor.stored_bytes.value_or(0);
  }
}

void AddSavedWeights(const SourceGraph& graph,
                     std::vector<SavedWeight>& saved) {
  for (const auto& [name, tensor] : graph.initializers) {
    saved.push_back({name, SavedBytes(tensor)});
  }
  for (const SourceNode& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      for (const SourceTensor& tensor : attribute.tensors) {
        saved.push_back({node.outputs.empty() ? tensor.name : node.outputs[0],
                         SavedBytes(tensor)});
      }
      for (const SourceGraph& inner : attribute.graphs) {
        AddSavedWeights(inner, saved);
      }
    }
  }
}

}  // namespace

std::vector<SavedWeight> ListSavedWeights(const Model& model) {
  std::vector<SavedWeight> saved;
  AddSavedWeights(model.graph, saved);
  for (const auto& [key, function] : model.functions) {
    AddSavedWeights(function.body, saved);
  }
  return saved;
}

}  // namespace memplan::onnx
