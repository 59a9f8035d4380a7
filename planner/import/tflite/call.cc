#include "planner/import/tflite/call.h"

#include <cmath>
#include <utility>

#include "planner/build/constants.h"

namespace memplan::tflite {
namespace {

struct RealRange {
  float low;
  float high;
};

RealRange RangeOf(Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return {-HUGE_VALF, HUGE_VALF};
    case Activation::kRelu:
      return {0, HUGE_VALF};
    case Activation::kReluN1To1:
      return {-1, 1};
    case Activation::kRelu6:
      return {0, 6};
    default:
      Decline("its fused activation, number {0}, is not a clamp",
              static_cast<int>(activation));
  }
}

// A byte for each of `count` numbers, of which the first is in the lowest bits.
std::string UnpackBits(const std::string& packed, int64_t count, int bits,
                       bool is_signed) {
  std::string bytes(count, 0);
  for (int64_t i = 0; i < count; ++i) {
    const auto byte = static_cast<uint8_t>(packed[i * bits / 8]);
    const int number = (byte >> (i * bits % 8)) & ((1 << bits) - 1);
    const bool negative = is_signed && number >= 1 << (bits - 1);
    bytes[i] = static_cast<char>(negative ? number - (1 << bits) : number);
  }
  return bytes;
}

}  // namespace

OperatorCall::OperatorCall(ModelImporter& importer, const OperatorInfo& op,
                           Origin origin)
    : RegionBuilder(importer, std::move(origin)),
      model_importer_(importer),
      op_(op),
      results_(op.outputs.size()) {}

void OperatorCall::Emit(Op op, Attributes attributes,
                        std::vector<Operand> operands) {
  Node node{op, std::move(attributes), std::move(operands), origin()};
  Require(!SignatureFault(node));
  for (const Operand& operand : node.operands) {
    if (!operand.present()) continue;
    const Tensor& x = operand.tensor;
    Require(ElementCount(x.shape) == 0 || importer().IsInside(x));
    Require(!Writes(operand.access) ||
            graph().storage(x.storage).space != Space::kWeight);
  }
  importer().Append(std::move(node));
}

const void* OperatorCall::EmptyTable() {
  // A table of no fields, after its list of them.
  alignas(4) static constexpr uint8_t kBytes[] = {4, 0, 4, 0, 4, 0, 0, 0};
  return kBytes + 4;
}

flexbuffers::Map OperatorCall::CustomOptions() {
  const auto stored = AsSpan(op_.table->custom_options());
  if (stored.empty()) return flexbuffers::Map::EmptyMap();
  custom_options_.assign(stored.begin(), stored.end());
  std::vector<uint8_t> visited;
  if (!flexbuffers::VerifyBuffer(custom_options_.data(), stored.size(),
                                 &visited)) {
    Refuse("its custom options are damaged");
  }
  return flexbuffers::GetRoot(custom_options_).AsMap();
}

int64_t OperatorCall::CustomInt(const std::string& key, int64_t lowest,
                                int64_t highest) {
  const flexbuffers::Reference option = CustomOptions()[key];
  const int64_t value = option.AsInt64();
  if (option.IsNull() || value < lowest || value > highest) {
    Decline("its option {0} must be from {1} to {2}", key, lowest, highest);
  }
  return value;
}

const TensorInfo& OperatorCall::ArgInfo(size_t i) const {
  if (!Has(i)) Decline("it lacks input {0}", i);
  return *model_importer_.model().Input(op_, i);
}

Value OperatorCall::ArgValue(size_t i) {
  ArgInfo(i);
  return importer().Find(*op_.inputs[i]);
}

Tensor OperatorCall::Arg(size_t i) {
  const TensorInfo& info = ArgInfo(i);
  const auto [stored, resource] = ArgValue(i);
  Require(resource == nullptr);
  const int64_t count = ElementCount(info.shape);
  const int bits = info.packed_bits;
  if (info.home != Home::kConstant) {
    if (bits > 0) Decline("only weights may have fewer than 8 bits");
    Require(stored.shape == info.shape);
    return stored;
  }
  if (info.sparse || info.bytes * 8 < count * (bits > 0 ? bits : 8) *
                                          ElementBytes(info.dtype)) {
    Decline("the data of a constant is sparse, compressed or cut short");
  }
  if (bits == 0) return stored;
  return AddConverted(
      graph(), stored.storage, ".widened", info.dtype, info.shape,
      [=, is_signed = info.dtype == DType::kI8](const std::string& packed) {
        return UnpackBits(packed, count, bits, is_signed);
      });
}

bool OperatorCall::IsQuantized(size_t i) const {
  const TensorInfo& info = ArgInfo(i);
  return IsNarrowInteger(info.dtype) && !info.Scales().empty();
}

Tensor OperatorCall::RealArg(size_t i) {
  if (ArgInfo(i).dtype == DType::kF32) return Arg(i);
  Require(IsConstant(i));
  if (!IsQuantized(i)) return Folded([&] { return Cast(Arg(i), DType::kF32); });
  importer().Note(
      "Quantised weights of float operators are widened to float32; LiteRT "
      "rounds their inputs to 8 bits instead, so its results differ a little. "
      "Quantise the activations too, and the weights stay small");
  return Folded([&] {
    Tensor real = Temporary(DType::kF32, ArgInfo(i).shape);
    quantized().Dequantize(QuantizedArg(i), real);
    return real;
  });
}

std::vector<Scalar> OperatorCall::Numbers(size_t i) {
  if (!IsConstant(i)) Decline("its input {0} must be a constant", i);
  return importer().constants().Numbers(Arg(i));
}

Dims OperatorCall::Ints(size_t i) {
  Dims numbers;
  for (const Scalar& number : Numbers(i)) {
    Require(!number.is_real());
    numbers.push_back(Bounds().Clamp(number.integer));
  }
  return numbers;
}

int64_t OperatorCall::Int(size_t i) {
  const Dims numbers = Ints(i);
  Require(numbers.size() == 1);
  return numbers.front();
}

const TensorInfo& OperatorCall::ResultInfo(size_t i) const {
  Require(i < result_count());
  const TensorInfo& info = model_importer_.model().tensors[op_.outputs[i]];
  if (info.packed_bits > 0) Decline("only weights may have fewer than 8 bits");
  return info;
}

Tensor OperatorCall::Result(size_t i) {
  const TensorInfo& info = ResultInfo(i);
  if (!results_[i]) results_[i] = Value{importer().AddFor(info)};
  return results_[i]->tensor;
}

Tensor OperatorCall::SizedResult(size_t i, const Dims& shape) {
  TensorInfo info = ResultInfo(i);
  if (ElementCount(info.shape) != ElementCount(shape) || info.shape.empty())
    info.shape = shape;
  results_[i] = Value{importer().AddFor(info)};
  return results_[i]->tensor;
}

void OperatorCall::Give(const Tensor& x, size_t i) {
  const TensorInfo& info = ResultInfo(i);
  const int64_t count = ElementCount(info.shape);
  Require(x.dtype == info.dtype && CheckedElementCount(x.shape) == count);
  if (count == 0) return Fill(Result(i), 0);
  if (!IsContiguous(x.layout()) ||
      graph().storage(x.storage).space == Space::kState) {
    return Copy(x, ViewAs(Result(i), x.shape));
  }
  Require(importer().IsInside(x));
  results_[i] = Value{ViewAs(x, info.shape)};
}

void OperatorCall::Give(const Value& value, size_t i) {
  if (value.resource == nullptr) return Give(value.tensor, i);
  Require(i < result_count());
  results_[i] = value;
}

Tensor OperatorCall::OwnState(const char* suffix, DType dtype,
                              const Dims& shape) {
  Require(Must(CheckedElementCount(shape)) <= INT32_MAX);
  return graph().AddTensor(ResultInfo().name + suffix, dtype, shape,
                           Space::kState);
}

Quantized OperatorCall::WithScheme(const TensorInfo& info, Tensor values) {
  if (info.quantization != nullptr && info.quantization->details_type() != 0) {
    Decline("its quantisation is by blocks or custom; quantise per channel");
  }
  const std::span<const float> scales = info.Scales();
  if (scales.empty() || IsFloat(info.dtype)) {
    Decline("it needs integers with a scale, and has {0} without",
            std::string(DTypeName(info.dtype)));
  }
  Quantized x{std::move(values), {scales.begin(), scales.end()}, {}};
  if (scales.size() > 1) {
    x.axis = static_cast<uint32_t>(info.quantization->axis());
    if (info.home != Home::kConstant) {
      Decline("only weights may be quantised per channel");
    }
  }
  const Bounds held = Bounds().Within(info.dtype);
  for (size_t i = 0; i < scales.size(); ++i) {
    const int64_t zero_point = info.ZeroPoint(i);
    // A channel of weights that are all zero may have no scale.
    const bool valid = scales[i] > 0 || (scales[i] == 0 && scales.size() > 1);
    if (!valid || std::isinf(scales[i]) ||
        held.Clamp(zero_point) != zero_point) {
      Decline("a scale or a zero point is out of range");
    }
    x.zero_points.push_back(static_cast<int32_t>(zero_point));
  }
  return x;
}

Tensor OperatorCall::Folded(llvm::function_ref<Tensor()> make) {
  const size_t first = Here().node;
  Tensor made = make();
  importer().FoldFrom(first);
  return made;
}

void OperatorCall::Activated(Activation activation,
                             llvm::function_ref<void(const Tensor&)> write) {
  const Tensor y = Result();
  if (activation == Activation::kNone) return write(y);
  const auto [low, high] = RangeOf(activation);
  const Tensor plain = Temporary(y.dtype, y.shape);
  write(plain);
  if (activation == Activation::kRelu) return Map(Function::kRelu, {plain}, y);
  Clamp(plain, Convert(low, y.dtype), Convert(high, y.dtype), y);
}

std::vector<Value> OperatorCall::Results() const {
  std::vector<Value> values;
  for (const std::optional<Value>& result : results_) {
    values.push_back(Must(result));
  }
  return values;
}

Bounds StoredRange(const Quantized& y, float low, float high) {
  const auto stored = [&](float real) {
    return Bounds().Clamp(
        Scalar(static_cast<double>(std::round(real / y.scale())) +
               y.zero_point())
            .integer);
  };
  return Bounds{stored(low), stored(high)}.Within(y.values.dtype);
}

Requantization ResultRule(const Quantized& y, Activation activation) {
  const auto [low, high] = RangeOf(activation);
  return {Rounding::kTwice, StoredRange(y, low, high)};
}

Tensor ChannelsFirst(const Tensor& image) {
  Require(image.rank() == 4);
  return Permute(image, {0, 3, 1, 2});
}

}  // namespace memplan::tflite
