#include "planner/import/pt2/builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/common/storages.h"
#include "planner/ir/steps.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

Dims DenseStrides(const Tensor& like) {
  if (ElementCount(like.shape) == 0 || Compact(like).shape != like.shape) {
    return ContiguousStrides(like.shape);
  }
  if (IsDense(like.layout())) return like.strides;
  Dims order(like.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int64_t axis) { return like.strides[axis]; });
  Dims strides(like.rank());
  int64_t stride = 1;
  for (const int64_t axis : order) {
    strides[axis] = stride;
    stride *= like.shape[axis];
  }
  return strides;
}

}  // namespace

Builder::Builder(const Program& program)
    : program_(program),
      tensors_(program.values.size()),
      numbers_(program.numbers.size()) {
  graph_.entry_points.emplace_back();
}

const Tensor& Builder::Example(ValueId id) const {
  const Value& value = program_.value(id);
  if (!value.fault.empty()) {
    Refuse("tensor '{0}' {1}{2}", value.name, value.fault,
           value.fault == kDataFault ? program_.data_remedy : "");
  }
  return value.example;
}

const Tensor& Builder::TensorOf(ValueId id) const {
  const std::optional<Tensor>& tensor = tensors_[Index(id)];
  if (!tensor) Refuse("value '{0}' is undefined", program_.value(id).name);
  return *tensor;
}

void Builder::CheckInside(const Tensor& x) const {
  const Storage& storage = graph_.storage(x.storage);
  const std::optional<ByteRange> extent = CheckedExtent(x.layout());
  if (!extent || extent->begin < 0 || extent->end > storage.size_bytes()) {
    Refuse(
        "a view of shape {0}, strides {1} and offset {2} lies outside the {3} "
        "bytes of '{4}'; clone the tensor that it is taken from",
        FormatShape(x.shape), FormatShape(x.strides), x.offset,
        storage.size_bytes(), storage.name);
  }
}

void Builder::Bind(ValueId id, Tensor tensor) {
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

Tensor Builder::TensorOf(const Argument& leaf, OriginId origin) {
  if (leaf.kind == Argument::Kind::kTensor) return TensorOf(leaf.value);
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

void Builder::Bind(const Argument& leaf, const Tensor& tensor) {
  if (leaf.kind == Argument::Kind::kTensor) Bind(leaf.value, tensor);
  if (!leaf.run_number) return;
  if (tensor.rank() != 0) Refuse("a tensor stands where a number should");
  numbers_[Index(*leaf.run_number)] = tensor;
}

Tensor Builder::AddFor(const Argument& leaf) {
  if (leaf.kind == Argument::Kind::kTensor) {
    return AddLike(program_.value(leaf.value).name.str(), Example(leaf.value));
  }
  if (!leaf.run_number) return AddNumber("number", leaf.number.dtype);
  const RunNumber& number = program_.numbers[Index(*leaf.run_number)];
  return AddNumber(number.name.str(), number.dtype);
}

Tensor Builder::AddNumber(std::string name, DType dtype) {
  const Tensor number = AddLike(std::move(name), {.dtype = dtype});
  number_storages_.insert(Index(number.storage));
  return number;
}

void Builder::Open(Node node) {
  if (++depth_ > kMaxRegionDepth) {
    Refuse("branches and loops nest more than {0} deep", kMaxRegionDepth);
  }
  Append(std::move(node));
}

void Builder::Close(OriginId origin) {
  --depth_;
  Append({.op = Op::kEnd, .origin = origin});
}

VariableId Builder::LoopIndex(int64_t count) {
  const auto [entry, added] = loop_indices_.try_emplace({depth_, count});
  if (loop_indices_.size() > kMaxVariables) {
    Refuse("the model has loops of more than {0} lengths", kMaxVariables);
  }
  if (added) {
    entry->second = graph_.AddVariable(
        {.name = Format("row{0}", graph_.variables.size()), .count = count});
  }
  return entry->second;
}

Tensor Builder::AddLike(std::string name, const Tensor& like, Space space) {
  const std::optional<int64_t> count = CheckedElementCount(like.shape);
  if (!count || *count > kMaxBytes / ElementBytes(like.dtype)) {
    Refuse("the size of '{0}', {1}, overflows", name, FormatShape(like.shape));
  }
  Tensor tensor =
      graph_.AddTensor(std::move(name), like.dtype, like.shape, space);
  tensor.strides = DenseStrides(like);
  return tensor;
}

Tensor Builder::Snapshot(const Tensor& x, OriginId origin) {
  const Tensor source = Compact(x);
  const Tensor copy =
      AddLike(graph_.storage(x.storage).name + ".before", source);
  Append({.op = Op::kCopy,
          .operands = {Read(source), Write(copy)},
          .origin = origin});
  return *Broadcast(copy, x.shape);
}

void Builder::Append(Node node) {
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

StorageId Builder::BaseOf(StorageId id) const {
  const auto found = bases_.find(id);
  return found == bases_.end() ? id : found->second;
}

void Builder::NoteView(StorageId view, StorageId base) {
  bases_.emplace(view, BaseOf(base));
}

// No number is carried around a loop, so one pass backwards finds every reader.
void Builder::DropUnneededNumbers() {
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

Graph Builder::Finish() && {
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
  TidyStorages(graph_);
  return std::move(graph_);
}

}  // namespace memplan::pt2
