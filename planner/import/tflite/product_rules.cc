// Convolutions, pools and matrix products.

#include <algorithm>
#include <utility>

#include "planner/import/tflite/fixed_point.h"
#include "planner/import/tflite/integer_formulas.h"
#include "planner/import/tflite/rules.h"
#include "planner/import/tflite/windows.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

constexpr int64_t kMaxIntegerBatches = 4096;

// The window of a convolution from `image`, which is [N, C, H, W].
WindowOptions SlideOver(const Tensor& image, const auto& options,
                        const std::vector<int64_t>& size,
                        const std::vector<int64_t>& dilations = {1, 1}) {
  WindowOptions window{
      .size = size,
      .strides = {options.stride_height(), options.stride_width()},
      .dilations = dilations};
  const bool same = options.padding() == wire::Padding::kSame;
  Require(same || options.padding() == wire::Padding::kValid);
  for (size_t i = 0; i < 2; ++i) {
    const int64_t stride = window.strides[i];
    Require(stride > 0 && window.size[i] > 0 && window.dilations[i] > 0);
    const int64_t span = (window.size[i] - 1) * window.dilations[i] + 1;
    const Pads pads = Window{span, stride, same}.PadsOn(image.shape[2 + i]);
    window.pads_before.push_back(pads.before);
    window.pads_after.push_back(pads.after);
  }
  return window;
}

// Where an operator has its operands, and what it does after the sum.
struct ProductForm {
  size_t x = 0;
  size_t weight = 1;
  size_t bias = 2;
  Activation activation = Activation::kNone;
  // Without a bias to tell: whether 16-bit inputs are summed in 32 bits.
  bool narrow_sums = false;
  // Whether pairs of 4 bits along the weight's last axis can stay so.
  bool takes_pairs = false;
};

bool AsksForNarrowSums(const auto& options) {
  constexpr int kInt32Code = 2;
  return options.bias_type() == kInt32Code;
}

OptionalTensor BiasOf(OperatorCall& call, const ProductForm& form) {
  if (!call.Has(form.bias) || call.ArgInfo(form.bias).bytes == 0) return {};
  const Tensor bias =
      call.IsQuantized(form.x) ? call.Arg(form.bias) : call.RealArg(form.bias);
  return ViewAs(bias, {ElementCount(bias.shape)});
}

// As TFLite Micro does, it takes several scales for those of the outputs.
Quantized WeightOf(OperatorCall& call, const ProductForm& form) {
  Quantized weight = call.QuantizedArg(form.weight);
  const Tensor stored = call.ArgValue(form.weight).tensor;
  if (form.takes_pairs && stored.dtype == DType::kI4x2) weight.values = stored;
  weight.axis = 0;
  return weight;
}

IntegerConvOptions IntegerOptions(OperatorCall& call, const ProductForm& form,
                                  ConvOptions conv) {
  conv.bias = BiasOf(call, form);
  if (conv.bias && conv.bias->dtype == DType::kI16) {
    conv.bias = call.Folded([&] { return call.Cast(*conv.bias, DType::kI64); });
  }
  const DType dtype = call.ArgInfo(form.x).dtype;
  const bool narrow = conv.bias ? conv.bias->dtype == DType::kI32
                                : dtype != DType::kI16 || form.narrow_sums;
  Require(IsNarrowInteger(call.ResultInfo().dtype));
  Requantization rule = ResultRule(call.QuantizedResult(), form.activation);
  if (!narrow) rule.rounding = Rounding::kOnce;
  return {
      .conv = std::move(conv), .result = rule, .short_multipliers = !narrow};
}

// `order` takes the stored weight's axes to those of ConvOp.
void Convolve(OperatorCall& call, const ProductForm& form, const Dims& order,
              ConvOptions conv) {
  const Tensor x = ChannelsFirst(call.Arg(form.x));
  if (!call.IsQuantized(form.x)) {
    const Tensor weight = Permute(call.RealArg(form.weight), order);
    conv.bias = BiasOf(call, form);
    return call.Activated(form.activation, [&](const Tensor& y) {
      call.Conv(x, weight, ChannelsFirst(y), conv);
    });
  }
  Quantized input = call.QuantizedArg(form.x).With(x);
  Quantized weight = WeightOf(call, form);
  weight = weight.With(Permute(weight.values, order), conv.transposed ? 1 : 0);
  Quantized y = call.QuantizedResult().With(ChannelsFirst(call.Result()));
  // The kernels take these zero points to be 0.
  if (weight.values.dtype != DType::kU8) weight.zero_points = {0};
  if (x.dtype == DType::kI16) input.zero_points = y.zero_points = {0};
  call.quantized().Conv(input, weight, y,
                        IntegerOptions(call, form, std::move(conv)));
}

const Dims& FilterShape(OperatorCall& call) {
  const Dims& shape = call.ArgInfo(1).shape;
  Require(shape.size() == 4 && ElementCount(shape) > 0);
  return shape;
}

WindowOptions FilterWindow(OperatorCall& call, const auto& options) {
  const Dims& filter = FilterShape(call);
  return SlideOver(ChannelsFirst(call.Arg(0)), options, {filter[1], filter[2]},
                   {options.dilation_height(), options.dilation_width()});
}

// The weight is [O, H, W, C / groups].
void LowerConv(OperatorCall& call) {
  const auto& options = call.Options<wire::Conv>();
  WindowOptions window = FilterWindow(call, options);
  Convolve(call,
           {.activation = options.activation(),
            .narrow_sums = AsksForNarrowSums(options),
            .takes_pairs = true},
           {0, 3, 1, 2},
           {.window = std::move(window),
            .groups = call.ArgInfo(0).shape[3] / FilterShape(call)[3]});
}

// The weight is [1, H, W, O].
void LowerDepthwiseConv(OperatorCall& call) {
  const auto& options = call.Options<wire::DepthwiseConv>();
  WindowOptions window = FilterWindow(call, options);
  Convolve(call, {.activation = options.activation()}, {3, 0, 1, 2},
           {.window = std::move(window), .groups = call.ArgInfo(0).shape[3]});
}

// The weight is [O, H, W, C], and the first input repeats the result's shape.
void LowerTransposedConv(OperatorCall& call) {
  const auto& options = call.Options<wire::TransposeConv>();
  const Dims& filter = FilterShape(call);
  const Tensor x = ChannelsFirst(call.Arg(2));
  const Tensor y = ChannelsFirst(call.Result());
  WindowOptions window = SlideOver(y, options, {filter[1], filter[2]});
  for (size_t i = 0; i < 2; ++i) {
    window.pads_after[i] = (x.shape[2 + i] - 1) * window.strides[i] +
                           window.size[i] - window.pads_before[i] -
                           y.shape[2 + i];
  }
  Convolve(call, {.x = 2, .bias = 3, .activation = options.activation()},
           {3, 0, 1, 2}, {.window = std::move(window), .transposed = true});
}

// The weight is [O, C]. The input is rows of C, whatever its shape.
void LowerFullyConnected(OperatorCall& call) {
  const auto& options = call.Options<wire::FullyConnected>();
  if (options.weights_format() != 0) Decline("its weights are shuffled");
  const ProductForm form{.activation = options.activation(),
                         .narrow_sums = AsksForNarrowSums(options),
                         .takes_pairs = true};
  const Dims& matrix = call.ArgInfo(1).shape;
  Require(matrix.size() == 2 && ElementCount(matrix) > 0);
  const int64_t rows = ElementCount(call.ArgInfo(0).shape) / matrix[1];
  const Tensor x = ViewAs(call.Arg(0), {rows, matrix[1]});
  if (!call.IsQuantized(0)) {
    const Tensor weight = Transpose(call.RealArg(1), 0, 1);
    const OptionalTensor bias = BiasOf(call, form);
    return call.Activated(form.activation, [&](const Tensor& y) {
      call.Matmul(x, weight, ViewAs(y, {rows, matrix[0]}), {.bias = bias});
    });
  }
  Quantized weight = WeightOf(call, form);
  if (weight.per_axis()) weight.zero_points = {0};
  call.quantized().Linear(
      call.QuantizedArg(0).With(x), weight,
      call.QuantizedResult().With(ViewAs(call.Result(), {rows, matrix[0]})),
      IntegerOptions(call, form, {}));
}

// No integer convolution takes 16-bit weights. The multiplier keeps 15 bits.
void MultiplyWide(OperatorCall& call, const Quantized& a, const Quantized& b) {
  const Quantized y = call.QuantizedResult();
  Require(a.zero_point() == 0 && b.zero_point() == 0 && y.zero_point() == 0 &&
          y.values.dtype == DType::kI16);
  const fb::Scaling scale = Shortened(ToScaling(
      static_cast<double>(a.scale()) * b.scale() / y.scale(), Rounding::kOnce));
  const Tensor sums = call.Temporary(DType::kI64, y.values.shape);
  call.Matmul(a.values, b.values, sums);
  Saturated16(
      ShiftRounding(Pointwise(sums) * scale.multiplier(), 31 - scale.shift()))
      .StoreExact(call, y.values);
}

void LowerBatchMatmul(OperatorCall& call) {
  const auto& options = call.Options<wire::BatchMatmul>();
  const auto flipped = [](const Tensor& x, bool flip) {
    Require(x.rank() >= 2);
    return flip ? Transpose(x, x.rank() - 2, x.rank() - 1) : x;
  };
  Tensor a = flipped(call.Arg(0), options.transpose_left());
  const Tensor y = call.Result();
  Require(y.rank() >= 2);
  if (!call.IsQuantized(0)) {
    return call.Product(a, flipped(call.RealArg(1), options.transpose_right()),
                        y);
  }
  if (call.ArgInfo(1).dtype == DType::kI16) {
    const Tensor b = flipped(call.Arg(1), options.transpose_right());
    return MultiplyWide(call, call.QuantizedArg(0).With(a),
                        call.QuantizedArg(1).With(b));
  }
  // Both factors get rows along which the sums run.
  const auto in_rows = [&](const Tensor& x) {
    if (IsContiguous(x.layout())) return x;
    return call.Folded([&] {
      Tensor copy = call.Temporary(x.dtype, x.shape);
      call.Copy(x, copy);
      return copy;
    });
  };
  a = in_rows(a);
  const Tensor b = in_rows(flipped(call.Arg(1), !options.transpose_right()));
  const auto batched = [&](const Tensor& x) {
    return BroadcastTo(x, Batched(y, x.shape[x.rank() - 2], x.shape.back()));
  };
  const Quantized left = call.QuantizedArg(0);
  Quantized right = call.QuantizedArg(1);
  right.scales = {right.scale()};
  const Quantized result = call.QuantizedResult();
  const IntegerConvOptions integer{.result = ResultRule(result)};
  const auto multiply = [&](const Tensor& x, const Tensor& w, const Tensor& z) {
    call.quantized().Linear(left.With(x), right.With(w), result.With(z),
                            integer);
  };
  const auto matrix_of = [](Tensor x, int64_t batch) {
    while (x.rank() > 2) {
      const int64_t extent = x.shape[0];
      x = Select(x, 0, batch % extent);
      batch /= extent;
    }
    return x;
  };
  const Dims matrix(b.shape.end() - 2, b.shape.end());
  if (ElementCount(b.shape) == ElementCount(matrix)) {
    return multiply(a, ViewAs(b, matrix), y);
  }
  const int64_t batches = ElementCount(Batched(y, 1, 1));
  Require(batches <= kMaxIntegerBatches);
  for (int64_t i = 0; i < batches; ++i) {
    multiply(matrix_of(batched(a), i), matrix_of(batched(b), i),
             matrix_of(y, i));
  }
}

WindowOptions PoolWindow(OperatorCall& call) {
  const auto& options = call.Options<wire::Pool>();
  return SlideOver(ChannelsFirst(call.Arg(0)), options,
                   {options.window_height(), options.window_width()});
}

// Stored values are pooled as they are, whatever the result's scale.
void LowerPool(OperatorCall& call, Pooling pooling) {
  const Activation activation = call.Options<wire::Pool>().activation();
  const auto pool = [&](const Tensor& y) {
    call.Pool(pooling, ChannelsFirst(call.Arg(0)), ChannelsFirst(y),
              PoolWindow(call));
  };
  if (!call.IsQuantized(0)) return call.Activated(activation, pool);
  const Tensor y = call.Result();
  const Requantization rule = ResultRule(call.QuantizedResult(), activation);
  const Bounds held = Bounds().Within(y.dtype);
  if (rule.bounds.lowest == held.lowest &&
      rule.bounds.highest == held.highest) {
    return pool(y);
  }
  const Tensor pooled = call.Temporary(y.dtype, y.shape);
  pool(pooled);
  call.quantized().Rescale({{pooled, FixedScale(1)}}, {y, FixedScale(1)}, rule);
}

void LowerL2Pool(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor squares = call.Apply(Function::kMul, {x, x}, x.dtype);
  const Tensor means = call.Temporary(x.dtype, call.ResultInfo().shape);
  call.Pool(Pooling::kAverageInside, ChannelsFirst(squares),
            ChannelsFirst(means), PoolWindow(call));
  call.Activated(call.Options<wire::Pool>().activation(), [&](const Tensor& y) {
    call.Map(Function::kSqrt, {means}, y);
  });
}

}  // namespace

void AddProductRules(Rules& rules) {
  rules.Add("CONV_2D", LowerConv);
  rules.Add("DEPTHWISE_CONV_2D", LowerDepthwiseConv);
  rules.Add("TRANSPOSE_CONV", LowerTransposedConv);
  rules.Add("FULLY_CONNECTED", LowerFullyConnected);
  rules.Add("BATCH_MATMUL", LowerBatchMatmul);
  rules.Add("AVERAGE_POOL_2D", LowerPool, Pooling::kAverageInside);
  rules.Add("MAX_POOL_2D", LowerPool, Pooling::kMax);
  rules.Add("L2_POOL_2D:float32", LowerL2Pool);
}

}  // namespace memplan::tflite
