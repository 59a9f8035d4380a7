#include <bit>

#include "llvm/ADT/StringMap.h"
#include "planner/import/onnx/model.h"
#include "planner/import/onnx/type.h"
#include "schema/limits.h"
#include "schema/support/digest.h"

namespace memplan::onnx {
namespace {

// Values are known by the order in which they are first mentioned.
class Hasher : public Digest {
 public:
  void AddGraph(const SourceGraph& graph) {
    AddNumber(std::ssize(graph.inputs));
    for (const ValueInfo& input : graph.inputs) {
      AddValue(input.name);
      AddNumber(input.type_code);
      if (!input.shape) continue;
      for (const SourceExtent& extent : *input.shape) {
        AddNumber(extent.number.value_or(-1));
      }
    }
    graphs_.push_back(&graph);
    for (const SourceNode& node : graph.nodes) {
      AddText(node.origin.op);
      AddText(node.overload);
      AddValues(node.inputs);
      for (const Attribute& attribute : node.attributes)
        AddAttribute(attribute);
      AddValues(node.outputs);
    }
    AddValues(graph.outputs);
    graphs_.pop_back();
  }

  void AddAttribute(const Attribute& attribute) {
    AddText(attribute.name);
    AddText(attribute.reference);
    AddNumbers(attribute.ints);
    for (const double real : attribute.reals) {
      AddNumber(std::bit_cast<int64_t>(real));
    }
    for (const std::string& text : attribute.texts) AddText(text);
    for (const SourceTensor& tensor : attribute.tensors) AddTensor(tensor);
    for (const SourceGraph& graph : attribute.graphs) AddGraph(graph);
  }

  void AddOpsets(const Opsets& opsets) {
    for (const auto& [domain, version] : opsets) {
      AddText(domain);
      AddNumber(version);
    }
  }

 private:
  void AddNumbers(const Dims& numbers) {
    AddNumber(std::ssize(numbers));
    for (const int64_t number : numbers) AddNumber(number);
  }

  // Scalars and short lists of integers are arguments rather than weights.
  void AddTensor(const SourceTensor& tensor) {
    constexpr int64_t kShortBytes = 256;
    AddNumber(tensor.type_code);
    if (tensor.shape.size() <= kMaxRank) AddNumbers(tensor.shape);
    const bool integers = tensor.type_code == Type(DType::kI64).code() ||
                          tensor.type_code == Type(DType::kI32).code();
    if (tensor.contents && tensor.stored_bytes <= kShortBytes &&
        (integers || tensor.shape.empty())) {
      llvm::cantFail(
          tensor.contents([&](std::string_view bytes) { AddBytes(bytes); }));
    }
  }

  void AddValue(const std::string& name) {
    const auto entry = numbers_.try_emplace(name, numbers_.size()).first;
    AddNumber(name.empty() ? -1 : entry->second);
    for (const SourceGraph* graph : graphs_) {
      const auto found = graph->initializers.find(name);
      if (found != graph->initializers.end()) AddTensor(found->second);
    }
  }

  void AddValues(const std::vector<std::string>& names) {
    AddNumber(std::ssize(names));
    for (const std::string& name : names) AddValue(name);
  }

  llvm::StringMap<int64_t> numbers_;
  std::vector<const SourceGraph*> graphs_;
};

}  // namespace

uint64_t Fingerprint(const Model& model, const std::vector<DimBinding>& dims,
                     uint64_t shapes_digest) {
  Hasher hasher;
  hasher.AddNumber(std::bit_cast<int64_t>(shapes_digest));
  hasher.AddOpsets(model.opsets);
  hasher.AddGraph(model.graph);
  for (const auto& [key, function] : model.functions) {
    hasher.AddText(std::get<1>(key));
    hasher.AddOpsets(function.opsets);
    hasher.AddGraph(function.body);
    for (const Attribute& attribute : function.defaults) {
      hasher.AddAttribute(attribute);
    }
  }
  for (const DimBinding& dim : dims) hasher.AddNumber(dim.value);
  return hasher.value();
}

}  // namespace memplan::onnx
