#include "planner/import/onnx/call.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "llvm/ADT/STLExtras.h"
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

}  // namespace

Dims BroadcastShapes(const Dims& a, const Dims& b) {
  if (std::optional<Dims> shape = JointShape(a, b)) return *std::move(shape);
  RefuseShapes("the shapes {0} and {1} do not broadcast", FormatShape(a),
               FormatShape(b));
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

int64_t CheckedSum(const Dims& terms) {
  return std::accumulate(terms.begin(), terms.end(), int64_t{0}, CheckedAdd);
}

OnnxCall::OnnxCall(ModelImporter& importer, const Site& site)
    : importer_(importer),
      site_(site),
      first_storage_(importer.graph().storages.size()),
      results_(site.node.outputs.size()) {}

const OnnxValue& OnnxCall::ValueOrSequence(size_t input) const {
  if (!Has(input)) Refuse("input {0} is missing", input);
  return *site_.inputs[input];
}

const OnnxValue& OnnxCall::ValueOf(size_t input) const {
  const OnnxValue& value = ValueOrSequence(input);
  if (value.items) Refuse("input {0} is a sequence, not a tensor", input);
  return value;
}

const OnnxValues& OnnxCall::ItemsOf(size_t input) const {
  const OnnxValue& value = ValueOrSequence(input);
  if (!value.items) Refuse("input {0} is a tensor, not a sequence", input);
  return *value.items;
}

OnnxValues OnnxCall::AllValues() const {
  OnnxValues values;
  for (size_t i = 0; i < input_count(); ++i) values.push_back(ValueOf(i));
  return values;
}

Tensor OnnxCall::In(size_t input) const {
  Require(!TypeOf(input).packed());
  return ValueOf(input).tensor;
}

bool OnnxCall::IsConstant(size_t input) const {
  return ElementCount(Shape(input)) == 0 ||
         (importer_.constants().IsConstant(ValueOf(input).tensor) &&
          ValueOf(input).sizing.kind != Sizing::kOpposed);
}

std::vector<Scalar> OnnxCall::ConstantNumbers(size_t input) const {
  if (!IsConstant(input)) {
    throw DataDependent(
        Format("the values of '{0}'", site_.node.inputs[input]));
  }
  return importer_.constants().Numbers(In(input));
}

Dims OnnxCall::ConstantInts(size_t input) const {
  Dims integers;
  for (const Scalar& number : ConstantNumbers(input)) {
    integers.push_back(number.integer);
  }
  return integers;
}

Scalar OnnxCall::ConstantNumber(size_t input) const {
  if (ElementCount(Shape(input)) != 1) {
    RefuseShapes("input {0} must be one number, not {1}", input,
                 Describe(ValueOf(input)));
  }
  return ConstantNumbers(input).front();
}

int64_t OnnxCall::Int(llvm::StringRef name,
                      std::optional<int64_t> fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kInt, !fallback);
  return found != nullptr ? found->ints.front() : *fallback;
}

double OnnxCall::Real(llvm::StringRef name,
                      std::optional<double> fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kReal, !fallback);
  return found != nullptr ? found->reals.front() : *fallback;
}

llvm::StringRef OnnxCall::Text(llvm::StringRef name,
                               llvm::StringRef fallback) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kText);
  return found != nullptr ? llvm::StringRef(found->texts.front()) : fallback;
}

Dims OnnxCall::Ints(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kInts);
  return found != nullptr ? found->ints : Dims();
}

std::vector<double> OnnxCall::Reals(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kReals);
  return found != nullptr ? found->reals : std::vector<double>();
}

size_t OnnxCall::TextCount(llvm::StringRef name) const {
  const Attribute* found = FindAttribute(site_, name, Kind::kTexts);
  return found != nullptr ? found->texts.size() : 0;
}

OnnxValue OnnxCall::TensorAttribute(llvm::StringRef name) {
  return importer_.Weight(
      FindAttribute(site_, name, Kind::kTensor, true)->tensors.front(),
      site_.ResultName(0));
}

void OnnxCall::Declare(size_t index, Type type, const Dims& shape) {
  CheckShape(type, shape);
  DeclarePartly(index, type, shape);
}

void OnnxCall::DeclarePartly(size_t index, Type type, const Dims& shape) {
  if (!Wants(index)) return;
  const OnnxValue* known = Declared(index);
  if (known == nullptr || known->type != type || known->shape != shape) {
    results_[index] = {OnnxValue{type, shape}};
  }
}

void OnnxCall::DeclareWithin(size_t index, Type type, const Dims& shape,
                             ExtentRange range) {
  DeclarePartly(index, type, shape);
  if (Wants(index)) results_[index].range = range;
}

const OnnxValue* OnnxCall::Declared(size_t index) const {
  return Wants(index) && results_[index].value ? &*results_[index].value
                                               : nullptr;
}

Tensor OnnxCall::Result(size_t index) {
  const OnnxValue* declared = Declared(index);
  Require(declared != nullptr && !declared->type.packed());
  Slot& slot = results_[index];
  if (!slot.placed) {
    slot = {
        importer_.Add(site_.ResultName(index), declared->type, declared->shape),
        true};
  }
  return slot.value->tensor;
}

void OnnxCall::ReturnValue(const OnnxValue& value, size_t index) {
  CheckShape(value.type, value.shape);
  if (!Wants(index)) return;
  Require(value.items || importer_.IsInside(value.tensor));
  results_[index] = {value, true};
}

Tensor OnnxCall::Literal(DType dtype, const Dims& shape,
                         const std::vector<Scalar>& elements) {
  return importer_.Literal(site_.origin.name + ".constant", dtype, shape,
                           elements);
}

Tensor OnnxCall::Temporary(DType dtype, const Dims& shape) {
  return importer_.Add(site_.origin.name + ".temporary", dtype, shape).tensor;
}

bool OnnxCall::Owns(const Tensor& x) const {
  return Index(x.storage) >= first_storage_ &&
         !importer_.constants().IsConstant(x);
}

void OnnxCall::Emit(Op op, Attributes attributes,
                    std::vector<Operand> operands) {
  Node node{op, std::move(attributes), std::move(operands)};
  Require(!SignatureFault(node));
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Operand& operand = node.operands[i];
    if (!operand.present()) continue;
    Require(importer_.IsInside(operand.tensor));
    Require(Writes(operand.access) ? Owns(operand.tensor)
                                   : !ClobbersInput(node, i));
  }
  nodes_.push_back(std::move(node));
}

std::optional<OnnxValues> OnnxCall::Commit() {
  std::set<StorageId> written;
  for (const Node& node : nodes_) {
    for (const Operand& operand : node.operands) {
      if (Writes(operand.access)) written.insert(operand.tensor.storage);
    }
  }
  OnnxValues values(result_count());
  for (size_t i = 0; i < result_count(); ++i) {
    if (!Wants(i)) continue;
    const std::optional<OnnxValue>& value = results_[i].value;
    if (!value || llvm::is_contained(value->shape, kUnknownExtent)) return {};
    if (!value->items && ElementCount(value->shape) == 0) {
      // It has no elements to compute, and as a view it could start anywhere.
      values[i] =
          importer_.AddWeight(site_.ResultName(i), value->type, value->shape);
      continue;
    }
    if (!results_[i].placed || (!value->items && Owns(value->tensor) &&
                                !written.contains(value->tensor.storage))) {
      return {};
    }
    values[i] = *value;
  }
  if (nodes_.empty()) return values;
  const OriginId origin = importer_.graph().AddOrigin(site_.origin);
  for (Node& node : nodes_) node.origin = origin;
  if (keeps_steps_ || !importer_.constants().Fold(nodes_)) {
    std::ranges::move(nodes_, std::back_inserter(importer_.entry().nodes));
  }
  return values;
}

void DeclareRankFrom(OnnxCall& call, Type type, size_t input,
                     size_t least_rank) {
  const size_t rank =
      std::max<size_t>(ElementCount(call.Shape(input)), least_rank);
  if (rank > kMaxRank) {
    Refuse("its result has {0} axes; the limit is {1}", rank, kMaxRank);
  }
  call.DeclarePartly(0, type, Dims(rank, kUnknownExtent));
}

}  // namespace memplan::onnx
