#include "planner/ir/graph.h"

#include <algorithm>
#include <utility>

#include "schema/limits.h"

namespace memplan {

Tensor Graph::AddTensor(std::string name, DType dtype, Dims shape,
                        Space space) {
  const auto id = static_cast<StorageId>(storages.size());
  Tensor tensor{id, dtype, shape, ContiguousStrides(shape)};
  storages.push_back({std::move(name), space, dtype, std::move(shape)});
  return tensor;
}

VariableId Graph::AddVariable(Variable variable) {
  variables.push_back(std::move(variable));
  return static_cast<VariableId>(variables.size() - 1);
}

OriginId Graph::AddOrigin(Origin origin) {
  origins.push_back(std::move(origin));
  return static_cast<OriginId>(origins.size() - 1);
}

bool CoversStorage(const Graph& graph, const Tensor& x) {
  return x.terms.empty() && IsDense(x.layout()) &&
         Extent(x.layout()).size() == graph.storage(x.storage).size_bytes();
}

bool CopiesOntoItself(const Node& node) {
  return node.op == Op::kCopy &&
         node.tensor(CopyOp::kX).dtype == node.tensor(CopyOp::kY).dtype &&
         SameElements(node.tensor(CopyOp::kX), node.tensor(CopyOp::kY));
}

bool HasEmptyOperand(const Node& node) {
  return std::ranges::any_of(node.operands, [](const Operand& x) {
    return x.present() && ElementCount(x.tensor.shape) == 0;
  });
}

std::optional<const char*> SignatureFault(const Node& node) {
  llvm::SmallVector<OperandLayout, 8> layouts;
  for (const Operand& operand : node.operands) {
    const Layout layout = operand.tensor.layout();
    if (layout.rank() > kMaxRank) return "an operand has too many axes";
    if (!CheckedExtent(layout)) return "an operand's size overflows";
    layouts.push_back({layout, operand.access});
  }
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(fb::Attributes::Pack(builder, &node.attributes));
  return SignatureFault(
      node.op,
      *flatbuffers::GetRoot<fb::Attributes>(builder.GetBufferPointer()),
      layouts);
}

bool ClobbersInput(const Node& node, size_t input) {
  const Tensor& read = node.operands[input].tensor;
  bool first_result = true;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Operand& result = node.operands[i];
    if (i == input || !Writes(result.access)) continue;
    const bool in_place = first_result && result.access == Access::kWrite &&
                          IsInPlaceSafe(node.op, input) &&
                          SameElements(read, result.tensor);
    if (!in_place && MayOverlap(read, result.tensor)) return true;
    if (result.access == Access::kWrite) first_result = false;
  }
  return false;
}

}  // namespace memplan
