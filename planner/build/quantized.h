// Quantised tensors, and the steps that compute on them. Scales and zero points
// are known when planning, and end up in attributes and in small weights.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/build/builder.h"
#include "schema/rescale.h"

namespace memplan {

// The real numbers (values - zero point) * scale. Each list has one entry for
// the whole tensor, or one for each place along `axis`. A convolution's weight
// may be kI4x2, with its axis of input channels halved.
struct Quantized {
  Tensor values;
  std::vector<float> scales = {1};
  std::vector<int32_t> zero_points = {0};
  size_t axis = 0;

  bool per_axis() const { return scales.size() > 1 || zero_points.size() > 1; }
  // These throw Unsupported if it has several.
  float scale() const;
  int32_t zero_point() const;
  // The same scheme for another view, or for other values.
  Quantized With(Tensor other, size_t other_axis = 0) const {
    return {std::move(other), scales, zero_points, other_axis};
  }
  bool SameScheme(const Quantized& other) const {
    return values.dtype == other.values.dtype && scales == other.scales &&
           zero_points == other.zero_points;
  }
};

// A closed range of stored values.
struct Bounds {
  int32_t lowest = INT32_MIN;
  int32_t highest = INT32_MAX;

  // The part that the type can hold.
  Bounds Within(DType dtype) const;
  int32_t Clamp(int64_t value) const {
    return static_cast<int32_t>(Bounded<int64_t>(value, lowest, highest));
  }
  bool operator==(const Bounds&) const = default;
};

// The multiplier and shift nearest to a scale. With kFloat they hold it exactly
// as a float. Throws Unsupported for one that is out of range, which only with
// kFloat includes negative ones.
fb::Scaling ToScaling(double scale, Rounding rounding, int32_t zero_point = 0);
// With 15 bits of its multiplier, as TFLite scales sums of 64 bits.
fb::Scaling Shortened(const fb::Scaling& full);

// How a step turns exact integers into its result.
struct Requantization {
  // kTwice and kOnce give the bits of TFLite, and kFloat is for ONNX and
  // PyTorch.
  Rounding rounding = Rounding::kFloat;
  // The result's type narrows them.
  Bounds bounds;
};

struct IntegerConvOptions {
  // Its bias is in units of x's scale times the weight's.
  ConvOptions conv;
  Requantization result;
  // See Shortened.
  bool short_multipliers = false;
  // Of every sum, in place of what the operands' scales give.
  std::optional<fb::Scaling> scaling;
};

// Methods throw Unsupported for what the primitives do not allow. Only weights,
// and the operands of Quantize and Dequantize, may be quantised per axis.
// Borrows both of its arguments.
class QuantizedBuilder {
 public:
  QuantizedBuilder(Builder& build, Graph& graph)
      : build_(build), graph_(graph) {}

  // As Builder::Conv, where x's padding is its zero point. The weight is i8, u8
  // or kI4x2. An i32 y takes the sums as they are, and an f32 y real numbers.
  void Conv(const Quantized& x, const Quantized& weight, const Quantized& y,
            const IntegerConvOptions& options);
  // y[..., O] = x[..., C] @ weight[O, C]^T, as a convolution of one tap. It
  // takes only the bias from `options.conv`.
  void Linear(const Quantized& x, const Quantized& weight, const Quantized& y,
              IntegerConvOptions options);

  // y = a + b, a - b or a * b, by `function`. The inputs broadcast.
  void Combine(Function function, const Quantized& a, const Quantized& b,
               const Quantized& y, const Requantization& result);
  // The same numbers in y's scheme.
  void Requantize(const Quantized& x, const Quantized& y,
                  const Requantization& result);
  // The primitive behind those two, for other formulas. See RescaleOp.
  struct Scaled {
    Tensor values;
    fb::Scaling scaling;
  };
  void Rescale(llvm::ArrayRef<Scaled> inputs, const Scaled& y,
               const Requantization& result, Function function = {},
               uint8_t headroom = 0);

  // y = function(x) for the stored values of an i8 or u8, by a table. y is an
  // f32, or an integer of up to 32 bits, which saturates.
  void Lookup(const Tensor& x, const Tensor& y,
              llvm::function_ref<double(int32_t)> function);
  // The same for a function of real numbers. Halves round to even.
  void MapReal(const Quantized& x, const Quantized& y,
               llvm::function_ref<float(float)> function);

  // From floats. Halves round to even with kFloat, and else away from zero.
  void Quantize(const Tensor& x, const Quantized& y,
                const Requantization& result = {});
  void Dequantize(const Quantized& x, const Tensor& y);

 private:
  Quantized AsSigned(Quantized weight);

  Builder& build_;
  Graph& graph_;
};

}  // namespace memplan
