// One call of an operator, as the rule that lowers it sees it.
#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "planner/build/builder.h"
#include "planner/import/onnx/importer.h"
#include "planner/import/onnx/type.h"

namespace memplan::onnx {

// The shape of a result depends on data. The message finishes the sentence
// "it depends on ...".
class DataDependent : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// By NumPy's rules. Refuses shapes that do not fit.
Dims BroadcastShapes(const Dims& a, const Dims& b);

// `axis` counted from the front. Refuses one outside [-rank, rank).
size_t CheckAxis(int64_t axis, size_t rank);

// The same for each; refuses one that is given twice.
Dims CheckAxes(Dims axes, size_t rank);

// An extent that depends on data, for DeclarePartly.
inline constexpr int64_t kUnknownExtent = -1;

// Arithmetic on numbers from a file. Refuses an overflow.
int64_t CheckedAdd(int64_t a, int64_t b);
int64_t CheckedMul(int64_t a, int64_t b);
int64_t CheckedSum(const Dims& terms);

// A rule first declares the type and shape of each result, then emits the steps
// that write them. It can end in four ways:
//  - It has written or returned every wanted result: the steps stand.
//  - It has declared them all, and returns without that or throws Unsupported
//    (Require, Must): the call is one opaque step with those results.
//  - It throws Unsupported or DataDependent earlier: the call is opaque, and
//    `value_info` must give the shapes that are not declared.
//  - It calls Refuse, or RefuseShapes if the inputs' shapes are at fault. The
//    caller adds the node's name.
//
// Rules need not treat constants apart: steps that read only constants are run
// when their values are first needed, and their results are weights.
class OnnxCall : public Builder {
 public:
  OnnxCall(ModelImporter& importer, const Site& site);

  // Without the domain: "Add".
  llvm::StringRef op() const { return site_.node.op; }
  // The version of the operator's domain that the model imports.
  int64_t opset() const { return site_.opset; }

  // Inputs, by position. The methods that need one refuse its absence.
  size_t input_count() const { return site_.inputs.size(); }
  bool Has(size_t input) const {
    return input < input_count() && site_.inputs[input].has_value();
  }
  Type TypeOf(size_t input) const { return ValueOf(input).type; }
  // In elements, even if they are packed.
  const Dims& Shape(size_t input) const { return ValueOf(input).shape; }
  // With any strides. Unsupported for a packed type.
  Tensor In(size_t input) const;
  OptionalTensor OptionalIn(size_t input) const {
    return Has(input) ? std::optional(In(input)) : std::nullopt;
  }

  // The elements of a small input, in C order. They throw DataDependent unless
  // it is a constant. ConstantNumber refuses any count but one.
  bool IsConstant(size_t input) const;
  std::vector<Scalar> ConstantNumbers(size_t input) const;
  Dims ConstantInts(size_t input) const;
  Scalar ConstantNumber(size_t input) const;

  // Attributes, by name. They refuse one of another kind, or one that is absent
  // and has no fallback. An absent list is empty.
  bool HasAttribute(llvm::StringRef name) const {
    return site_.attributes.contains(std::string_view(name));
  }
  int64_t Int(llvm::StringRef name, std::optional<int64_t> fallback = {}) const;
  bool Flag(llvm::StringRef name, bool fallback = false) const {
    return Int(name, fallback) != 0;
  }
  double Real(llvm::StringRef name, std::optional<double> fallback = {}) const;
  llvm::StringRef Text(llvm::StringRef name,
                       llvm::StringRef fallback = "") const;
  Dims Ints(llvm::StringRef name) const;
  std::vector<double> Reals(llvm::StringRef name) const;
  size_t TextCount(llvm::StringRef name) const;
  size_t Axis(llvm::StringRef name, size_t rank,
              std::optional<int64_t> fallback = {}) const {
    return CheckAxis(Int(name, fallback), rank);
  }
  // For a list that later opsets moved from an attribute to an input.
  Dims IntsOrInput(llvm::StringRef name, size_t input) const {
    return Has(input) ? ConstantInts(input) : Ints(name);
  }

  // Counts results that the node leaves out by an empty name.
  size_t result_count() const { return results_.size(); }
  // Whether the node names the result.
  bool Wants(size_t index) const { return site_.Wants(index); }
  // Does nothing to a result that is not wanted. Refuses a shape that is
  // negative or overflows.
  void Declare(size_t index, Type type, const Dims& shape);
  // What is known of a shape before the rule reads what may be data. If it
  // is, `value_info` or --dim must supply each kUnknownExtent.
  void DeclarePartly(size_t index, Type type, const Dims& shape);
  // The same, where the inputs limit the one unknown extent. Unless a flag or
  // the file says more, it is planned at the top of the range.
  void DeclareWithin(size_t index, Type type, const Dims& shape,
                     ExtentRange range);
  // Where to write a declared result: contiguous, and the same on each call.
  // The rule must then write all of it. Unsupported for a packed type, or a
  // result that is not wanted.
  Tensor Result(size_t index = 0);
  Tensor Result(size_t index, Type type, const Dims& shape) {
    Declare(index, type, shape);
    return Result(index);
  }
  // The same two for a first result that has the first input's type.
  void DeclareShape(const Dims& shape) { Declare(0, TypeOf(0), shape); }
  Tensor ResultOfShape(const Dims& shape) {
    return Result(0, TypeOf(0), shape);
  }
  // Makes a view of an input, a temporary or a literal the result, which need
  // not have been declared.
  void Return(const Tensor& view, size_t index = 0) {
    ReturnValue(OnnxValue::Of(view), index);
  }

  // A weight with these elements, in C order. Only for compute types.
  Tensor Literal(DType dtype, const Dims& shape,
                 const std::vector<Scalar>& elements);
  // The same of rank 1.
  Tensor List(DType dtype, const auto& numbers) {
    return Literal(dtype, {std::ssize(numbers)},
                   std::vector<Scalar>(numbers.begin(), numbers.end()));
  }

  // Inputs must not be written. A step may write the elements that it reads
  // only where IsInPlaceSafe.
  Tensor Temporary(DType dtype, const Dims& shape) override;
  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override;

  // Even of constants, whose result would be larger than they are.
  void KeepSteps() { keeps_steps_ = true; }

  // For the reader itself, and rules that pass values on whatever their type.
  ModelImporter& importer() { return importer_; }
  const Site& site() const { return site_; }
  // Each refuses the other's kind of value.
  const OnnxValue& ValueOf(size_t input) const;
  const OnnxValues& ItemsOf(size_t input) const;
  const OnnxValue& ValueOrSequence(size_t input) const;
  // ValueOf each input.
  OnnxValues AllValues() const;
  OnnxValue TensorAttribute(llvm::StringRef name);
  void ReturnValue(const OnnxValue& value, size_t index = 0);
  // Null if the result is not declared.
  const OnnxValue* Declared(size_t index) const;
  std::optional<ExtentRange> DeclaredRange(size_t index) const {
    return Wants(index) ? results_[index].range : std::nullopt;
  }
  // Adds the steps to the graph and gives the results, with a default for each
  // that is not wanted. Nothing if a wanted one is not written.
  std::optional<OnnxValues> Commit();

 private:
  struct Slot {
    std::optional<OnnxValue> value;
    // Whether the value has its tensor.
    bool placed = false;
    std::optional<ExtentRange> range;
  };

  // Whether it is one of the call's results or temporaries.
  bool Owns(const Tensor& x) const;

  ModelImporter& importer_;
  const Site& site_;
  size_t first_storage_ = 0;
  std::vector<Slot> results_;
  std::vector<Node> nodes_;
  bool keeps_steps_ = false;
};

// Declares that the first result has an axis for each element of `input`, and
// at least `least_rank`.
void DeclareRankFrom(OnnxCall& call, Type type, size_t input,
                     size_t least_rank = 0);

}  // namespace memplan::onnx
