#include "planner/import/pt2/importer.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/builder.h"
#include "planner/import/common/origins.h"

namespace memplan::pt2 {
namespace {

using llvm::StringRef;

// The stack is "key,path,class;...", outermost first. A path such as
// "layers.slice(1, 3, None).0" has commas of its own, and its key as many.
StringRef InnermostModule(StringRef stack) {
  StringRef path = stack.substr(stack.rfind(';') + 1).rsplit(',').first;
  for (size_t skip = (path.count(',') + 1) / 2; skip > 0; --skip) {
    path = path.split(',').second;
  }
  return path;
}

// Decomposition wraps a custom operator that mutates, passing it first.
StringRef OperatorName(const SourceNode& node) {
  if (node.target != "higher_order.auto_functionalized_v2" ||
      node.arguments.empty()) {
    return node.target;
  }
  StringRef wrapped = node.arguments.front().argument.text;
  return wrapped.consume_front("torch.ops.") ? wrapped : node.target;
}

}  // namespace

StringRef ProgramImporter::NameOf(const SourceNode& node) const {
  if (node.computes_number) {
    return program_.numbers[Index(*node.outputs[0].run_number)].name;
  }
  return node.results.empty() ? node.name
                              : program_.value(node.results.front()).name;
}

Origin ProgramImporter::OriginOf(const SourceNode& node) const {
  Origin origin{.name = NameOf(node).str(),
                .op = OperatorName(node).str(),
                .module = InnermostModule(node.module_stack).str()};
  SetSource(node.stack_trace, origin);
  return origin;
}

ProgramImporter::ProgramImporter(const Program& program)
    : GraphImporter("row"),
      program_(program),
      tensors_(program.values.size()),
      numbers_(program.numbers.size()) {}

const Tensor& ProgramImporter::Example(ValueId id) const {
  const SourceValue& value = program_.value(id);
  if (!value.fault.empty()) {
    Refuse("tensor '{0}' {1}{2}", value.name, value.fault,
           value.fault == kDataFault ? program_.data_remedy : "");
  }
  return value.example;
}

const Tensor& ProgramImporter::TensorOf(ValueId id) const {
  const std::optional<Tensor>& tensor = tensors_[Index(id)];
  if (!tensor) Refuse("value '{0}' is undefined", program_.value(id).name);
  return *tensor;
}

void ProgramImporter::CheckInside(const Tensor& x) const {
  if (IsInside(x)) return;
  const Storage& storage = graph_.storage(x.storage);
  Refuse(
      "a view of shape {0}, strides {1} and offset {2} lies outside the {3} "
      "bytes of '{4}'; clone the tensor that it is taken from",
      FormatShape(x.shape), FormatShape(x.strides), x.offset,
      storage.size_bytes(), storage.name);
}

void ProgramImporter::Bind(ValueId id, Tensor tensor) {
  const Tensor& example = Example(id);
  if (tensor.dtype != example.dtype || tensor.shape != example.shape) {
    Refuse("tensor '{0}' comes out as {1}{2}, but the file says {3}{4}; {5}",
           program_.value(id).name, DTypeName(tensor.dtype),
           FormatShape(tensor.shape), DTypeName(example.dtype),
           FormatShape(example.shape),
           program_.dims.empty() ? "export the model again"
                                 : "export it for these values of --dim");
  }
  // An empty view may start anywhere, even past the end of its storage.
  if (ElementCount(tensor.shape) == 0) {
    tensor.offset = 0;
    tensor.strides = ContiguousStrides(tensor.shape);
  }
  CheckInside(tensor);
  tensors_[Index(id)] = std::move(tensor);
}

Tensor ProgramImporter::TensorOf(const Argument& leaf, OriginId origin) {
  if (leaf.is_tensor()) return TensorOf(leaf.value);
  if (leaf.run_number && numbers_[Index(*leaf.run_number)]) {
    return *numbers_[Index(*leaf.run_number)];
  }
  const Tensor number = AddFor(leaf);
  Node node = FillNode(number, leaf.number);
  if (leaf.kind != Argument::Kind::kNumber) {
    // An opaque operator returned it, and its kernel has no place for that.
    node = {.operands = {Write(number)}};
    node.attributes.kernel = "memplan.unknown_number";
  }
  node.origin = origin;
  Append(std::move(node));
  return number;
}

void ProgramImporter::Bind(const Argument& leaf, const Tensor& tensor) {
  if (leaf.is_tensor()) Bind(leaf.value, tensor);
  if (!leaf.run_number) return;
  if (tensor.rank() != 0) Refuse("a tensor stands where a number should");
  numbers_[Index(*leaf.run_number)] = tensor;
}

Tensor ProgramImporter::AddFor(const Argument& leaf) {
  if (leaf.is_tensor()) {
    return AddLike(program_.value(leaf.value).name.str(), Example(leaf.value));
  }
  if (!leaf.run_number) return AddNumber("number", leaf.number.dtype);
  const RunNumber& number = program_.numbers[Index(*leaf.run_number)];
  return AddNumber(number.name.str(), number.dtype);
}

Tensor ProgramImporter::AddNumber(std::string name, DType dtype) {
  const Tensor number = AddLike(std::move(name), {.dtype = dtype});
  number_storages_.insert(Index(number.storage));
  return number;
}

void ProgramImporter::Append(Node node) {
  for (const Operand& operand : node.operands) {
    if (!operand.present()) continue;
    CheckInside(operand.tensor);
    if (!Writes(operand.access)) continue;
    if (frozen_.contains(Index(operand.tensor.storage))) {
      Refuse(
          "it writes to '{0}', which has a view that only the example inputs' "
          "strides allow; export with contiguous example inputs",
          graph_.storage(operand.tensor.storage).name);
    }
    written_.insert(Index(BaseOf(operand.tensor.storage)));
  }
  // An opaque kernel gets the overlaps that PyTorch's would.
  for (size_t i = 0; node.op != Op::kOpaque && i < node.operands.size(); ++i) {
    Operand& operand = node.operands[i];
    if (operand.access == Access::kRead && ClobbersInput(node, i)) {
      operand.tensor = Snapshot(operand.tensor, node.origin);
    }
  }
  entry().nodes.push_back(std::move(node));
}

StorageId ProgramImporter::BaseOf(StorageId id) const {
  const auto found = bases_.find(id);
  return found == bases_.end() ? id : found->second;
}

// No number is carried around a loop, so one pass backwards finds every reader.
void ProgramImporter::DropUnneededNumbers() {
  if (number_storages_.empty()) return;
  const auto need = [&](const Operand& operand) {
    if (operand.present())
      number_storages_.erase(Index(operand.tensor.storage));
  };
  for (const Port& output : entry().outputs) need(output.operand);
  std::vector<Node> kept;
  for (Node& node : llvm::reverse(entry().nodes)) {
    if (!node.operands.empty() &&
        node.operands.back().access == Access::kWrite &&
        number_storages_.contains(Index(node.operands.back().tensor.storage))) {
      continue;
    }
    std::ranges::for_each(node.operands, need);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  entry().nodes = std::move(kept);
}

Graph ProgramImporter::Finish() && {
  DropUnneededNumbers();
  for (const uint32_t id : written_) {
    Space& space = graph_.storages[id].space;
    if (space == Space::kWeight) space = Space::kState;
  }
  for (Port& port : entry().inputs) {
    if (written_.contains(Index(port.operand.tensor.storage))) {
      port.operand.access = Access::kUpdate;
    }
  }
  return std::move(*this).GraphImporter::Finish();
}

}  // namespace memplan::pt2
