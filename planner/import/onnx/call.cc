#include "planner/import/onnx/call.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/import/onnx/builder.h"
#include "schema/limits.h"

namespace memplan::onnx {
namespace {

using Kind = Attribute::Kind;

// Null if it is absent and not required.
const Attribute* FindAttribute(const Site& site, llvm::StringRef name,
                               Kind kind, bool required = false) {
  const auto found = site.attributes.find(std::string_view(name));
  if (found == site.attributes.end()) {
    if (required) Refuse("attribute '{0}' is missing", name);
    return nullptr;
  }
  if (found->second.attribute->kind != kind) {
    Refuse("attribute '{0}' has the wrong type", name);
  }
  return found->second.attribute;
}

bool IsInside(const Tensor& x, const Graph& graph) {
  const std::optional<ByteRange> extent = CheckedExtent(x.layout());
  return extent && extent->begin >= 0 &&
         extent->end <= graph.storage(x.storage).size_bytes();
}

}  // namespace

Dims BroadcastShapes(const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& extent = shape[shape.size() - shorter.size() + i];
    if (extent == 1) extent = shorter[i];
    if (shorter[i] != 1 && shorter[i] != extent) {
      RefuseShapes("the shapes {0} and {1} do not broadcast", FormatShape(a),
                   FormatShape(b));
    }
  }
  return shape;
}

size_t CheckAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    RefuseShapes("axis {0} is out of range for {1} axes", axis, rank);
  }
  return axis < 0 ? axis + count : axis;
}

Dims CheckAxes(Dims axes, size_t rank) {
  std::vector<bool> seen(rank);
  for (int64_t& axis : axes) {
    axis = static_cast<int64_t>(CheckAxis(axis, rank));
    if (seen[axis]) Refuse("axis {0} is given twice", axis);
    seen[axis] = true;
  }
  return axes;
}

int64_t CheckedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) Refuse("{0} + {1} overflows", a, b);
  return sum;
}

int64_t CheckedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    Refuse("{0} * {1} overflows", a, b);
  }
  return product;
}

struct Call::Slot {
  std::optional<Value> value;
  // Whether the value has its tensor.
  bool placed = false;
  std::optional<ExtentRange> range;
};

Call::Call(Builder& builder, const Site& site)
    : builder_(builder),
      site_(site),
      first_storage_(builder.graph().storages.size()),
      results_(site.node.outputs.size()) {}

Call::~Call() = default;

llvm::StringRef Call::op() const { return site_.node.op; }

int64_t Call::opset() const { return site_.opset; }

size_t Call::input_count() const { return site_.inputs.size(); }

bool Call::Has(size_t input) const {
  return input < input_count() && site_.inputs[input].has_value();
}

const Value& Call::ValueOrSequence(size_t input) const {
  if (!Has(input)) Refuse("input {0} is missing", input);
  return *site_.inputs[input];
}

const Value& Call::ValueOf(size_t input) const {
  const Value& value = ValueOrSequence(input);
  if (value.items) Refuse("input {0} is a sequence, not a tensor", input);
  return value;
}

const std::vector<Value>& Call::ItemsOf(size_t input) const {
  const Value& value = ValueOrSequence(input);
  if (!value.items) Refuse("input {0} is a tensor, not a sequence", input);
  return *value.items;
}

Type Call::TypeOf(size_t input) const { return ValueOf(input).type; }

const Dims& Call::Shape(size_t input) const { return ValueOf(input).shape; }

Tensor Call::In(size_t input) const {
  Require(!TypeOf(input).packed());
  return ValueOf(input).tensor;
}

std::optional<Tensor> Call::OptionalIn(size_t input) const {
  return Has(input) ? std::optional(In(input)) : std::nullopt;
}

Tensor Call::PackedIn(size_t input) const {
  Require(TypeOf(input).packed());
  return ValueOf(input).tensor;
}

bool Call::IsConstant(size_t input) const {
  return ElementCount(Shape(input)) == 0 ||
         (builder_.IsConstant(ValueOf(input).tensor) &&
          ValueOf(input).sizing.kind != Sizing::kOpposed);
}

std::vector<Scalar> Call::ConstantNumbers(size_t input) const {
  if (!IsConstant(input)) {
    throw DataDependent(
        Format("the values of '{0}'", site_.node.inputs[input]));
  }
  return builder_.Numbers(In(input));
}

Dims Call::ConstantInts(size_t input) const {
  Dims integers;
  for (const Scalar& number : ConstantNumbers(input)) {
    integers.push_back(number.integer);
  }
  return integers;
}

Scalar Call::ConstantNumber(size_t input) const {
  if (ElementCount(Shape(input)) != 1) {
    RefuseShapes("input {0} must be one number, not {1}", input,
                 Describe(ValueOf(input)));
  }
  return ConstantNumbers(input).front();
}

bool Call::HasAttribute(llvm::StringRef name) const {
  return site_.attributes.contains(std::string_view(name));
}

int64_t Call::Int(llvm::StringRef name, std::optional<int64_t> fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kInt, !fallback);
  return found != nullptr ? found->ints.front() : *fallback;
}

bool Call::Flag(llvm::StringRef name, bool fallback) const {
  return Int(name, fallback) != 0;
}

double Call::Real(llvm::StringRef name, std::optional<double> fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kReal, !fallback);
  return found != nullptr ? found->reals.front() : *fallback;
}

llvm::StringRef Call::Text(llvm::StringRef name,
                           llvm::StringRef fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kText);
  return found != nullptr ? llvm::StringRef(found->texts.front()) : fallback;
}

Dims Call::Ints(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kInts);
  return found != nullptr ? found->ints : Dims();
}

std::vector<double> Call::Reals(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kReals);
  return found != nullptr ? found->reals : std::vector<double>();
}

std::vector<llvm::StringRef> Call::Texts(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kTexts);
  if (found == nullptr) return {};
  return {found->texts.begin(), found->texts.end()};
}

Value Call::TensorAttribute(llvm::StringRef name) {
  return builder_.Weight(
      FindAttribute(site_, name, Kind::kTensor, true)->tensors.front(),
      Wants(0) ? site_.ResultName(0) : site_.origin.name);
}

size_t Call::Axis(llvm::StringRef name, size_t rank,
                  std::optional<int64_t> fallback) const {
  return CheckAxis(Int(name, fallback), rank);
}

Dims Call::IntsOrInput(llvm::StringRef name, size_t input) const {
  return Has(input) ? ConstantInts(input) : Ints(name);
}

size_t Call::result_count() const { return results_.size(); }

bool Call::Wants(size_t index) const {
  return index < result_count() && !site_.node.outputs[index].empty();
}

void Call::Declare(size_t index, Type type, const Dims& shape) {
  CheckShape(type, shape);
  DeclarePartly(index, type, shape);
}

void Call::DeclarePartly(size_t index, Type type, const Dims& shape) {
  if (!Wants(index)) return;
  const Value* known = Declared(index);
  if (known == nullptr || known->type != type || known->shape != shape) {
    results_[index] = {Value{type, shape}};
  }
}

void Call::DeclareWithin(size_t index, Type type, const Dims& shape,
                         ExtentRange range) {
  DeclarePartly(index, type, shape);
  if (Wants(index)) results_[index].range = range;
}

std::optional<ExtentRange> Call::DeclaredRange(size_t index) const {
  return Wants(index) ? results_[index].range : std::nullopt;
}

const Value* Call::Declared(size_t index) const {
  return Wants(index) && results_[index].value ? &*results_[index].value
                                               : nullptr;
}

Tensor Call::Result(size_t index) {
  const Value* declared = Declared(index);
  Require(declared != nullptr && !declared->type.packed());
  Slot& slot = results_[index];
  if (!slot.placed) {
    slot = {
        builder_.Add(site_.ResultName(index), declared->type, declared->shape),
        true};
  }
  return slot.value->tensor;
}

Tensor Call::Result(size_t index, Type type, const Dims& shape) {
  Declare(index, type, shape);
  return Result(index);
}

void Call::Return(const Tensor& view, size_t index) {
  ReturnValue(Value::Of(view), index);
}

void Call::ReturnValue(const Value& value, size_t index) {
  CheckShape(value.type, value.shape);
  if (!Wants(index)) return;
  Require(value.items || IsInside(value.tensor, builder_.graph()));
  results_[index] = {value, true};
}

Tensor Call::Literal(DType dtype, const Dims& shape,
                     const std::vector<Scalar>& elements) {
  return builder_.Literal(site_.origin.name + ".constant", dtype, shape,
                          elements);
}

Tensor Call::Temporary(DType dtype, const Dims& shape) {
  return builder_.Add(site_.origin.name + ".temporary", dtype, shape).tensor;
}

bool Call::Owns(const Tensor& x) const {
  return Index(x.storage) >= first_storage_ && !builder_.IsConstant(x);
}

void Call::Emit(Op op, Attributes attributes, std::vector<Operand> operands) {
  Node node{op, std::move(attributes), std::move(operands)};
  Require(!SignatureFault(node));
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Operand& operand = node.operands[i];
    if (!operand.present()) continue;
    Require(IsInside(operand.tensor, builder_.graph()));
    Require(Writes(operand.access) ? Owns(operand.tensor)
                                   : !ClobbersInput(node, i));
  }
  nodes_.push_back(std::move(node));
}

std::optional<std::vector<Value>> Call::Commit() {
  std::set<StorageId> written;
  bool constant = true;
  for (const Node& node : nodes_) {
    constant &= node.op != Op::kOpaque && !IsControl(node.op);
    for (const Operand& operand : node.operands) {
      if (!operand.present()) continue;
      const Tensor& x = operand.tensor;
      if (Writes(operand.access)) written.insert(x.storage);
      constant &= Owns(x) || builder_.IsConstant(x);
    }
  }
  std::vector<Value> values(result_count());
  for (size_t i = 0; i < result_count(); ++i) {
    if (!Wants(i)) continue;
    const std::optional<Value>& value = results_[i].value;
    if (!value || llvm::is_contained(value->shape, kUnknownExtent)) return {};
    if (value->items) {
      values[i] = *value;
      continue;
    }
    if (ElementCount(value->shape) == 0) {
      // It has no elements to compute, and as a view it could start anywhere.
      values[i] =
          builder_.Empty(site_.ResultName(i), value->type, value->shape);
      continue;
    }
    if (!results_[i].placed ||
        (Owns(value->tensor) && !written.contains(value->tensor.storage))) {
      return {};
    }
    values[i] = *value;
  }
  if (nodes_.empty()) return values;
  const OriginId origin = builder_.graph().AddOrigin(site_.origin);
  for (Node& node : nodes_) node.origin = origin;
  if (constant) {
    builder_.Fold(std::move(nodes_));
  } else {
    std::ranges::move(nodes_, std::back_inserter(builder_.entry().nodes));
  }
  return values;
}

void DeclareRankFrom(Call& call, Type type, size_t input, size_t least_rank) {
  const size_t rank =
      std::max<size_t>(ElementCount(call.Shape(input)), least_rank);
  if (rank > kMaxRank) {
    Refuse("its result has {0} axes; the limit is {1}", rank, kMaxRank);
  }
  call.DeclarePartly(0, type, Dims(rank, kUnknownExtent));
}

}  // namespace memplan::onnx
