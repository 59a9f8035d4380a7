// One operator of a model, as a rule sees it.
#pragma once

#include <string>
#include <vector>

#include "flatbuffers/flexbuffers.h"
#include "planner/build/quantized.h"
#include "planner/build/region_builder.h"
#include "planner/import/tflite/importer.h"
#include "planner/import/tflite/model_generated.h"

namespace memplan::tflite {

using wire::Activation;

// An Unsupported with a reason, which continues "X does not run:".
struct Declined : Unsupported {
  explicit Declined(std::string reason) : why(std::move(reason)) {}

  std::string why;
};

template <typename... Values>
[[noreturn]] void Decline(const char* format, Values&&... values) {
  throw Declined(Format(format, std::forward<Values>(values)...));
}

// A rule reads the operands and writes every result. If it throws Unsupported,
// as these methods do for whatever a file may have wrong, its steps are dropped
// and the operator stays opaque. Steps that read only constants become weights.
class OperatorCall : public RegionBuilder {
 public:
  OperatorCall(ModelImporter& importer, const OperatorInfo& op, Origin origin);

  ModelImporter& importer() { return model_importer_; }
  Graph& graph() { return model_importer_.graph(); }
  const OperatorInfo& op() const { return op_; }
  QuantizedBuilder quantized() { return {*this, graph()}; }

  // Checks the step's signature, and that its views are within their storages.
  void Emit(Op op, Attributes attributes,
            std::vector<Operand> operands) override;

  // A table of model.fbs, with its defaults if the operator has none such.
  template <typename Table>
  const Table& Options() const {
    const Table* options = op_.table->options_as<Table>();
    return options != nullptr ? *options
                              : *static_cast<const Table*>(EmptyTable());
  }
  // Those of a custom operator. They last as long as the call.
  flexbuffers::Map CustomOptions();
  // One of them, which must be there and within the closed range.
  int64_t CustomInt(const std::string& key, int64_t lowest = 0,
                    int64_t highest = INT32_MAX);

  size_t arg_count() const { return op_.inputs.size(); }
  bool Has(size_t i) const { return i < arg_count() && op_.inputs[i]; }
  const TensorInfo& ArgInfo(size_t i) const;
  Value ArgValue(size_t i);
  // Contiguous. A variable is state, which a rule may write. Constants of fewer
  // than 8 bits are widened.
  Tensor Arg(size_t i);
  OptionalTensor OptionalArg(size_t i) {
    return Has(i) ? OptionalTensor(Arg(i)) : std::nullopt;
  }
  // Whether it is an integer with a scale.
  bool IsQuantized(size_t i) const;
  Quantized QuantizedArg(size_t i) { return WithScheme(ArgInfo(i), Arg(i)); }
  // As floats: a constant that is quantised or of 16 bits is converted now.
  Tensor RealArg(size_t i);
  bool IsConstant(size_t i) {
    return importer().constants().IsConstant(Arg(i));
  }
  // A constant's elements in C order.
  std::vector<Scalar> Numbers(size_t i);
  // The same for integers of 32 bits, and for just one.
  Dims Ints(size_t i);
  int64_t Int(size_t i);

  size_t result_count() const { return op_.outputs.size(); }
  const TensorInfo& ResultInfo(size_t i = 0) const;
  // Contiguous, of the file's type and shape, for the rule to write.
  Tensor Result(size_t i = 0);
  Quantized QuantizedResult(size_t i = 0) {
    return WithScheme(ResultInfo(i), Result(i));
  }
  // For a result that the converter leaves without a shape. No rule can read
  // one whose shape is not the file's.
  Tensor SizedResult(size_t i, const Dims& shape);
  // Makes the elements of `x` the result, without a copy where it can.
  void Give(const Tensor& x, size_t i = 0);
  void Give(const Value& value, size_t i);

  // State that the host's kernel keeps to itself, and that starts as zeros.
  Tensor OwnState(const char* suffix, DType dtype, const Dims& shape);

  // `values` with the scales and zero points that the file gives that tensor.
  static Quantized WithScheme(const TensorInfo& info, Tensor values);
  // Gives what `make` does. Its steps are folded if they read only constants.
  Tensor Folded(llvm::function_ref<Tensor()> make);
  // Gives the first result as the activation of the floats or plain integers
  // that `write` leaves in its argument.
  void Activated(Activation activation,
                 llvm::function_ref<void(const Tensor&)> write);

  // After the rule.
  std::vector<Value> Results() const;

 private:
  static const void* EmptyTable();

  ModelImporter& model_importer_;
  const OperatorInfo& op_;
  std::vector<std::optional<Value>> results_;
  // Aligned, which they need not be in the file.
  std::vector<uint8_t> custom_options_;
};

// The rounding of 32-bit sums, and the stored values that an activation leaves.
Requantization ResultRule(const Quantized& y,
                          Activation activation = Activation::kNone);
// The stored values of the real numbers from `low` to `high`.
Bounds StoredRange(const Quantized& y, float low, float high);

// [N, H, W, C] as [N, C, H, W].
Tensor ChannelsFirst(const Tensor& image);

}  // namespace memplan::tflite
