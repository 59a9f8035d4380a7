#include "planner/import/pt2/call.h"

#include <algorithm>
#include <utility>

namespace memplan::pt2 {
namespace {

using Kind = Argument::Kind;

// Stands for the destination's storage until Commit, so that reading the old
// value can be told from reading the new.
constexpr auto kDestination = static_cast<StorageId>(UINT32_MAX);

void Retarget(Tensor& tensor, StorageId storage) {
  if (tensor.storage == kDestination) tensor.storage = storage;
}

}  // namespace

AtenCall::AtenCall(ProgramImporter& importer, const SourceNode& node)
    : importer_(importer), node_(node), results_(node.results.size()) {}

const Argument* AtenCall::Find(Key key) const {
  int position = 0;
  for (const auto& [name, argument] : node_.arguments) {
    if (key.name != nullptr ? name == key.name : position++ == key.position) {
      return argument.kind == Kind::kNone ? nullptr : &argument;
    }
  }
  return nullptr;
}

const Argument& AtenCall::Get(Key key, Kind kind) const {
  const Argument* argument = Find(key);
  if (argument == nullptr || argument->kind != kind) throw Unsupported();
  return *argument;
}

std::vector<OptionalTensor> AtenCall::OptionalList(Key key) const {
  std::vector<OptionalTensor> tensors;
  for (const Argument& item : Get(key, Kind::kList).items) {
    tensors.emplace_back();
    if (item.kind == Kind::kNone) continue;
    Require(item.is_tensor());
    tensors.back() = importer_.TensorOf(item.value);
  }
  return tensors;
}

std::vector<Tensor> AtenCall::List(Key key) const {
  std::vector<Tensor> tensors;
  for (OptionalTensor& tensor : OptionalList(key)) {
    tensors.push_back(Must(std::move(tensor)));
  }
  return tensors;
}

Input AtenCall::TensorOrNumber(Key key) const {
  const Argument* argument = Find(key);
  if (argument != nullptr && argument->is_tensor()) return In(key);
  return Number(key);
}

Dims AtenCall::Ints(Key key) const {
  if (!Has(key)) return {};
  if (Find(key)->kind == Kind::kNumber) return {Int(key)};
  Dims numbers;
  for (const Argument& item : Get(key, Kind::kList).items) {
    Require(item.kind == Kind::kNumber);
    numbers.push_back(item.number.integer);
  }
  return numbers;
}

size_t AtenCall::Axis(Key key, size_t rank,
                      std::optional<int64_t> fallback) const {
  Require(rank > 0);
  return WrapAxis(Int(key, fallback), rank);
}

const Tensor& AtenCall::Expected(size_t index) const {
  Require(index < result_count());
  return importer_.Example(node_.results[index]);
}

Tensor AtenCall::Result(size_t index) {
  const Tensor& expected = Expected(index);
  OptionalTensor& result = results_[index];
  if (!result) {
    result = importer_.AddLike(
        importer_.program().value(node_.results[index]).name.str(), expected);
  }
  return *result;
}

OptionalTensor AtenCall::Gradient(size_t position) {
  const std::span<const Argument> outputs = node_.outputs;
  const Dims mask = Ints("output_mask");
  Require(position < mask.size() && outputs.size() == mask.size());
  if (!outputs[position].is_tensor()) return {};
  const Tensor result = Result(
      std::ranges::count_if(outputs.first(position), &Argument::is_tensor));
  if (mask[position] != 0) return result;
  // Tracing gives some operators a result that their kernels leave undefined.
  Fill(result, 0);
  return {};
}

Tensor AtenCall::CopyOfSelf() {
  Tensor y = Result();
  Copy(In(0), y);
  return y;
}

void AtenCall::Return(const Tensor& view, size_t index) {
  Require(index < result_count());
  if (copies_views_ || destination_) return Copy(view, Result(index));
  results_[index] = view;
}

Tensor AtenCall::Temporary(DType dtype, const Dims& shape) {
  Require(CheckedElementCount(shape).has_value());
  return importer_.AddLike(
      importer_.NameOf(node_).str() + ".temporary",
      {.dtype = dtype, .shape = shape, .strides = ContiguousStrides(shape)});
}

void AtenCall::Emit(Op op, Attributes attributes,
                    std::vector<Operand> operands) {
  Node node{op, std::move(attributes), std::move(operands)};
  Require(op == Op::kOpaque || !SignatureFault(node));
  nodes_.push_back(std::move(node));
}

void AtenCall::SetDestination(Tensor destination) {
  Require(result_count() == 1);
  results_[0] = destination;
  results_[0]->storage = kDestination;
  destination_ = std::move(destination);
}

void AtenCall::MoveOntoDestination(OriginId origin) {
  const StorageId storage = destination_->storage;
  Retarget(*results_[0], storage);
  std::vector<Node> kept;
  bool overwritten = false;
  for (Node& node : nodes_) {
    bool writes = false;
    for (Operand& operand : node.operands) {
      if (overwritten && operand.access == Access::kRead &&
          MayOverlap(operand.tensor, *destination_)) {
        operand.tensor = importer_.Snapshot(operand.tensor, origin);
      }
      writes |=
          Writes(operand.access) && operand.tensor.storage == kDestination;
      Retarget(operand.tensor, storage);
    }
    if (CopiesOntoItself(node)) continue;
    overwritten |= writes;
    kept.push_back(std::move(node));
  }
  nodes_ = std::move(kept);
}

void AtenCall::Commit() {
  const Program& program = importer_.program();
  // Rules ignore placeholders, such as an evaluated batch norm's statistics.
  for (size_t i = 0; i < result_count(); ++i) {
    if (results_[i]) continue;
    Require(ElementCount(Expected(i).shape) == 0);
    const Tensor empty = Result(i);
    if (program.value(node_.results[i]).used) Fill(empty, 0);
  }
  if (!nodes_.empty()) {
    const OriginId origin =
        importer_.graph().AddOrigin(importer_.OriginOf(node_));
    if (destination_) MoveOntoDestination(origin);
    for (Node& node : nodes_) {
      node.origin = origin;
      importer_.Append(std::move(node));
    }
  }
  for (size_t i = 0; i < result_count(); ++i) {
    importer_.Bind(node_.results[i],
                   destination_ ? *destination_ : *results_[i]);
  }
  if (stands_in_for_) {
    importer_.Freeze(*stands_in_for_);
    importer_.Freeze(results_[0]->storage);
  }
}

}  // namespace memplan::pt2
