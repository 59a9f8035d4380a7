#include "planner/build/quantized.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/build/constants.h"
#include "planner/build/pointwise.h"

namespace memplan {
namespace {

template <typename T>
bool AllTheSame(const std::vector<T>& list) {
  return std::ranges::adjacent_find(list, std::not_equal_to<>()) == list.end();
}

// A list whose entries are all the same is stored once.
template <typename T>
Tensor AddChannelList(Graph& graph, const char* kind, DType dtype,
                      std::vector<T> list, int64_t count) {
  if (AllTheSame(list)) list.resize(1);
  return BroadcastTo(AddConstant(graph, kind, dtype, {std::ssize(list)}, list),
                     {count});
}

// Of `x`'s scales or zero points: a number, or floats that broadcast to it.
template <typename T>
Input SpreadList(Graph& graph, const char* kind, const Quantized& x,
                 const std::vector<T>& list) {
  Require(!list.empty());
  if (AllTheSame(list)) return Scalar(static_cast<double>(list.front()));
  Require(x.axis < x.values.rank() &&
          x.values.shape[x.axis] == std::ssize(list));
  Dims line(x.values.rank(), 1);
  line[x.axis] = std::ssize(list);
  return ViewAs(AddConstant(graph, kind, DType::kF32, {std::ssize(list)},
                            std::vector<float>(list.begin(), list.end())),
                line);
}

// One of the weight's lists, with one entry or one for each of `count` outputs.
template <typename T>
std::vector<T> ForEachOutput(const Quantized& weight, std::vector<T> list,
                             const ConvOptions& conv, int64_t count) {
  Require(!list.empty());
  if (AllTheSame(list)) return {list.front()};
  const Dims& shape = weight.values.shape;
  const bool depthwise = conv.groups == count && conv.groups == shape[0];
  Require(weight.axis == (conv.transposed && !depthwise ? 1 : 0) &&
          std::ssize(list) == shape[weight.axis] &&
          count <= ElementCount(shape));
  // The groups of a transposed weight share its axis of outputs.
  std::vector<T> repeated(count);
  for (size_t i = 0; i < repeated.size(); ++i) {
    repeated[i] = list[i % list.size()];
  }
  return repeated;
}

fb::Scaling OutputScaling(float x, float weight, float y,
                          const IntegerConvOptions& options) {
  if (options.scaling) return *options.scaling;
  const Rounding rounding = options.result.rounding;
  if (rounding == Rounding::kFloat) return ToScaling(x * weight / y, rounding);
  const fb::Scaling full = ToScaling(double{x} * weight / y, rounding);
  return options.short_multipliers ? Shortened(full) : full;
}

// Rows [..., C] as an image [1, C, 1, rows].
Tensor RowsAsImage(const Tensor& rows) {
  return Unsqueeze(Unsqueeze(Transpose(rows, 0, 1), 1), 0);
}

Dims RowsShape(const Tensor& x) {
  Require(x.rank() > 0);
  const std::span<const int64_t> shape = x.shape;
  return {ElementCount(shape.first(x.rank() - 1)), x.shape.back()};
}

}  // namespace

float Quantized::scale() const {
  Require(!scales.empty() && AllTheSame(scales));
  return scales.front();
}

int32_t Quantized::zero_point() const {
  Require(!zero_points.empty() && AllTheSame(zero_points));
  return zero_points.front();
}

Bounds Bounds::Within(DType dtype) const {
  Bounds type;
  if (dtype == DType::kI8) type = {INT8_MIN, INT8_MAX};
  if (dtype == DType::kU8) type = {0, UINT8_MAX};
  if (dtype == DType::kI16) type = {INT16_MIN, INT16_MAX};
  return {type.Clamp(lowest), type.Clamp(highest)};
}

fb::Scaling ToScaling(double scale, Rounding rounding, int32_t zero_point) {
  const bool as_float = rounding == Rounding::kFloat;
  Require(as_float ? std::abs(scale) < 0x1p126
                   : scale >= 0 && scale < 0x1p30 - 1);
  if (as_float) scale = static_cast<float>(scale);
  int shift = 0;
  int64_t multiplier = std::llround(std::frexp(scale, &shift) * 0x1p31);
  if (multiplier > INT32_MAX) {
    multiplier /= 2;
    ++shift;
  }
  if (shift < (as_float ? kLeastFloatShift : kLeastShift)) {
    return {0, 0, zero_point};
  }
  return {static_cast<int32_t>(multiplier), shift, zero_point};
}

fb::Scaling Shortened(const fb::Scaling& full) {
  Require(full.shift() + 16 <= kMostShift);
  const int64_t rounded = (int64_t{full.multiplier()} + (1 << 15)) >> 16;
  return {static_cast<int32_t>(std::min<int64_t>(rounded, INT16_MAX)),
          full.shift() + 16, 0};
}

// Both the values and the zero points of a u8 lose 128.
Quantized QuantizedBuilder::AsSigned(Quantized weight) {
  Tensor& values = weight.values;
  if (values.dtype != DType::kU8) return weight;
  for (int32_t& zero_point : weight.zero_points) zero_point -= 128;
  const Storage& storage = graph_.storage(values.storage);
  if (storage.space != Space::kWeight || storage.dtype != DType::kU8) {
    const Tensor moved = build_.Temporary(DType::kI8, values.shape);
    Lookup(values, moved, [](int32_t value) { return value - 128; });
    values = moved;
    return weight;
  }
  const auto flip = [](std::string bytes) {
    for (char& byte : bytes) byte = static_cast<char>(byte ^ 0x80);
    return bytes;
  };
  const Dims shape = storage.shape;
  values.dtype = DType::kI8;
  values.storage =
      AddConverted(graph_, values.storage, ".signed", DType::kI8, shape, flip)
          .storage;
  return weight;
}

void QuantizedBuilder::Conv(const Quantized& x, const Quantized& weight,
                            const Quantized& y,
                            const IntegerConvOptions& options) {
  const ConvOptions& conv = options.conv;
  Require(y.values.rank() > 2 && weight.values.rank() > 2);
  const int64_t outputs = y.values.shape[1];
  const Quantized signed_weight = AsSigned(weight);
  Attributes attributes{.strides = conv.window.strides,
                        .pads_before = conv.window.pads_before,
                        .pads_after = conv.window.pads_after,
                        .dilations = conv.window.dilations};
  attributes.groups = conv.groups;
  attributes.transposed = conv.transposed;
  attributes.rounding = options.result.rounding;
  attributes.input_offset = attributes.padding = x.zero_point();
  std::vector<Operand> operands = {Read(x.values), Read(signed_weight.values),
                                   Optional(conv.bias), Write(y.values)};
  operands.resize(IntegerConvOp::kCount);

  if (y.values.dtype != DType::kI32) {
    std::vector<int32_t> multipliers;
    std::vector<int8_t> shifts;
    for (const float scale :
         ForEachOutput(weight, weight.scales, conv, outputs)) {
      const fb::Scaling scaling =
          OutputScaling(x.scale(), scale, y.scale(), options);
      multipliers.push_back(scaling.multiplier());
      shifts.push_back(static_cast<int8_t>(scaling.shift()));
    }
    operands[IntegerConvOp::kMultipliers] = Read(AddChannelList(
        graph_, "multipliers", DType::kI32, std::move(multipliers), outputs));
    operands[IntegerConvOp::kShifts] = Read(AddChannelList(
        graph_, "shifts", DType::kI8, std::move(shifts), outputs));
  }
  if (IsNarrowInteger(y.values.dtype)) {
    const Bounds bounds = options.result.bounds.Within(y.values.dtype);
    attributes.zero_point = y.zero_point();
    attributes.lowest = bounds.lowest;
    attributes.highest = bounds.highest;
  }
  const std::vector<int32_t> zeros =
      ForEachOutput(weight, signed_weight.zero_points, conv, outputs);
  if (zeros != std::vector<int32_t>{0}) {
    Require(llvm::all_of(zeros, llvm::isInt<8>));
    operands[IntegerConvOp::kWeightZeros] = Read(AddChannelList(
        graph_, "weight_zeros", DType::kI8,
        std::vector<int8_t>(zeros.begin(), zeros.end()), outputs));
  }
  build_.Emit(Op::kIntegerConv, std::move(attributes), std::move(operands));
}

void QuantizedBuilder::Linear(const Quantized& x, const Quantized& weight,
                              const Quantized& y, IntegerConvOptions options) {
  Require(weight.values.rank() == 2);
  options.conv = {.window = {.strides = {1, 1},
                             .dilations = {1, 1},
                             .pads_before = {0, 0},
                             .pads_after = {0, 0}},
                  .bias = options.conv.bias};
  const Tensor rows = build_.ReshapeOrCopy(x.values, RowsShape(x.values));
  Conv(x.With(RowsAsImage(rows)),
       weight.With(Unsqueeze(Unsqueeze(weight.values, 2), 2), weight.axis),
       y.With(RowsAsImage(ViewAs(y.values, RowsShape(y.values)))), options);
}

void QuantizedBuilder::Rescale(llvm::ArrayRef<Scaled> inputs, const Scaled& y,
                               const Requantization& result, Function function,
                               uint8_t headroom) {
  const Bounds bounds = result.bounds.Within(y.values.dtype);
  Attributes attributes{.function = function};
  attributes.rounding = result.rounding;
  attributes.headroom = headroom;
  attributes.lowest = bounds.lowest;
  attributes.highest = bounds.highest;
  std::vector<Operand> operands;
  for (const Scaled& x : inputs) {
    operands.push_back(Read(BroadcastTo(x.values, y.values.shape)));
    attributes.scalings.push_back(x.scaling);
  }
  operands.push_back(Write(y.values));
  attributes.scalings.push_back(y.scaling);
  build_.Emit(Op::kRescale, std::move(attributes), std::move(operands));
}

void QuantizedBuilder::Combine(Function function, const Quantized& a,
                               const Quantized& b, const Quantized& y,
                               const Requantization& result) {
  // The value that the result scales is in units of `unit`.
  double unit = 1;
  uint8_t headroom = 0;
  if (function == Function::kMul) {
    unit = static_cast<double>(a.scale()) * b.scale();
  } else if (result.rounding != Rounding::kFloat) {
    unit = 2.0 * std::max(a.scale(), b.scale());
    const bool wide =
        ElementBytes(a.values.dtype) > 1 || ElementBytes(b.values.dtype) > 1;
    headroom = wide ? 15 : 20;
  }
  const auto scaled = [&](const Quantized& x, double scale) {
    return Scaled{x.values, ToScaling(scale, result.rounding, x.zero_point())};
  };
  const auto input = [&](const Quantized& x) {
    return scaled(x, function == Function::kMul ? 1 : x.scale() / unit);
  };
  Rescale(
      {input(a), input(b)},
      scaled(y, unit / std::ldexp(static_cast<double>(y.scale()), headroom)),
      result, function, headroom);
}

void QuantizedBuilder::Requantize(const Quantized& x, const Quantized& y,
                                  const Requantization& result) {
  const double ratio = static_cast<double>(x.scale()) / y.scale();
  Rescale({{x.values, ToScaling(1, result.rounding, x.zero_point())}},
          {y.values, ToScaling(ratio, result.rounding, y.zero_point())},
          result);
}

void QuantizedBuilder::Lookup(const Tensor& x, const Tensor& y,
                              llvm::function_ref<double(int32_t)> function) {
  const size_t width = ElementBytes(y.dtype);
  Require(width <= sizeof(uint32_t) &&
          (y.dtype == DType::kF32 || !IsFloat(y.dtype)));
  const Bounds bounds = Bounds().Within(y.dtype);
  Attributes attributes;
  attributes.entries.resize(kTableEntries * width / sizeof(uint32_t));
  auto* const bytes = reinterpret_cast<char*>(attributes.entries.data());
  for (int32_t i = 0; i < int32_t{kTableEntries}; ++i) {
    const double value =
        function(x.dtype == DType::kI8 && i > INT8_MAX ? i - 256 : i);
    const int32_t bits = y.dtype == DType::kF32
                             ? std::bit_cast<int32_t>(static_cast<float>(value))
                             : bounds.Clamp(Scalar(value).integer);
    std::memcpy(bytes + i * width, &bits, width);
  }
  build_.Emit(Op::kLookup, std::move(attributes),
              {Read(BroadcastTo(x, y.shape)), Write(y)});
}

void QuantizedBuilder::MapReal(const Quantized& x, const Quantized& y,
                               llvm::function_ref<float(float)> function) {
  Lookup(x.values, y.values, [&](int32_t value) -> double {
    const float real =
        function(static_cast<float>(value - x.zero_point()) * x.scale());
    if (IsFloat(y.values.dtype)) return real;
    return std::nearbyint(real / y.scale()) +
           static_cast<float>(y.zero_point());
  });
}

void QuantizedBuilder::Quantize(const Tensor& x, const Quantized& y,
                                const Requantization& result) {
  Require(IsFloat(x.dtype) && IsNarrowInteger(y.values.dtype));
  const Pointwise scale = AsFormula(SpreadList(graph_, "scales", y, y.scales));
  const Pointwise zero =
      AsFormula(SpreadList(graph_, "zero_points", y, y.zero_points));
  const Pointwise rounded =
      result.rounding == Rounding::kFloat
          ? Pointwise(Function::kQuantize, {x, scale, zero})
          : Pointwise(Function::kRoundAway, {x / scale}) + zero;
  const Bounds bounds = result.bounds.Within(y.values.dtype);
  Pointwise(Function::kClamp, {rounded, bounds.lowest, bounds.highest})
      .StoreTruncated(build_, y.values);
}

void QuantizedBuilder::Dequantize(const Quantized& x, const Tensor& y) {
  build_.Map(Function::kDequantize,
             {x.values, SpreadList(graph_, "scales", x, x.scales),
              SpreadList(graph_, "zero_points", x, x.zero_points)},
             y);
}

}  // namespace memplan
