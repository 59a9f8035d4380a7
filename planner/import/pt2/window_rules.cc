// Convolutions and pools, and their backward operators.

#include <algorithm>
#include <string>

#include "planner/import/pt2/emit.h"
#include "planner/import/pt2/gradients.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using Extents = std::vector<int64_t>;

// One value for each spatial axis; a single value stands for all.
Extents PerAxis(const Call& call, Key key, size_t axes, int64_t fallback) {
  const Dims given = call.Ints(key);
  Extents values(given.begin(), given.end());
  if (values.size() <= 1)
    values.assign(axes, given.empty() ? fallback : given[0]);
  Require(values.size() == axes);
  for (const int64_t value : values) Require(value >= 0 && value <= INT32_MAX);
  return values;
}

// PyTorch lets the batch axis be left out.
Tensor WithBatch(const Tensor& x, size_t axes) {
  Require(x.rank() == axes + 1 || x.rank() == axes + 2);
  return x.rank() == axes + 1 ? Unsqueeze(x, 0) : x;
}

void Convolve(Call& call, bool transposed) {
  const DType dtype = call.Expected().dtype;
  const Tensor weight = Cast(call, call.In("weight"), dtype);
  Require(weight.rank() > 2);
  const size_t axes = weight.rank() - 2;
  Attributes attributes;
  attributes.transposed = transposed;
  attributes.groups = call.Int("groups", 1);
  attributes.strides = PerAxis(call, "stride", axes, 1);
  attributes.dilations = PerAxis(call, "dilation", axes, 1);
  const bool named = call.node().overload == "padding";
  attributes.pads_before = attributes.pads_after =
      named ? Extents(axes, 0) : PerAxis(call, "padding", axes, 0);
  const Extents extra = PerAxis(call, "output_padding", axes, 0);
  for (size_t i = 0; i < axes; ++i) {
    if (transposed) attributes.pads_after[i] -= extra[i];
    if (!named || call.Text("padding", "valid") != "same") continue;
    Require(weight.shape[i + 2] <= INT32_MAX);
    const int64_t total = attributes.dilations[i] * (weight.shape[i + 2] - 1);
    attributes.pads_before[i] = total / 2;
    attributes.pads_after[i] = total - total / 2;
  }
  std::optional<Tensor> bias = call.OptionalIn("bias");
  if (bias) bias = Cast(call, *bias, dtype);
  call.Emit(Op::kConv, std::move(attributes),
            {Read(WithBatch(Cast(call, call.In(0), dtype), axes)), Read(weight),
             Optional(bias), Write(WithBatch(call.Result(), axes))});
}

// One convolution, whose pads after are whatever gives y its shape.
void FittedConv(Call& call, Attributes attributes, Tensor x,
                const Tensor& weight, const Tensor& y) {
  attributes.pads_after.clear();
  for (size_t axis = 2; axis < x.rank(); ++axis) {
    const int64_t wide = (attributes.transposed ? y : x).shape[axis];
    const int64_t narrow = (attributes.transposed ? x : y).shape[axis];
    Require(std::max(narrow, weight.shape[axis]) <= INT32_MAX / 2);
    int64_t after = (narrow - 1) * attributes.strides[axis - 2] +
                    (weight.shape[axis] - 1) * attributes.dilations[axis - 2] +
                    1 - attributes.pads_before[axis - 2] - wide;
    if (after < 0 && !attributes.transposed) {
      Require(wide + after > 0);
      x.shape[axis] += std::exchange(after, 0);
    }
    attributes.pads_after.push_back(after);
  }
  call.Emit(Op::kConv, std::move(attributes),
            {Read(x), Read(weight), {}, Write(y)});
}

// The weight's gradient for a convolution from `wide` to `narrow`: `narrow`
// slides over `wide`, with the batch as channels and stride and dilation
// exchanged.
void FilterGradient(Call& call, Attributes attributes, const Tensor& wide,
                    const Tensor& narrow, const Tensor& dw) {
  const int64_t groups = std::exchange(attributes.groups, 1);
  const int64_t batch = wide.shape[0];
  const int64_t inputs = dw.shape[1];
  Require(groups > 0 && groups <= wide.shape[1] && narrow.shape[0] == batch &&
          wide.shape[1] / groups == inputs && narrow.shape[1] == dw.shape[0] &&
          dw.shape[0] % groups == 0);
  attributes.transposed = false;
  std::swap(attributes.strides, attributes.dilations);
  const auto regroup = [](const Tensor& x, int64_t first, int64_t second) {
    Dims shape = x.shape;
    shape[0] = first;
    shape[1] = second;
    return Reshape(x, shape);
  };
  // Many groups would be many steps. Their filters are small, so one step finds
  // each image's share, as a group of its own, and another sums the shares.
  constexpr int64_t kMostGroupSteps = 32;
  const auto images = regroup(wide, batch * groups, inputs);
  const auto filters = regroup(narrow, batch * dw.shape[0], 1);
  if (groups > kMostGroupSteps && batch > 0 && images && filters) {
    Dims shape = dw.shape;
    shape.insert(shape.begin(), batch);
    const Tensor shares = call.Temporary(AccumulatorType(dw.dtype), shape);
    shape.erase(shape.begin());
    shape[0] *= batch;
    attributes.groups = batch * groups;
    FittedConv(call, std::move(attributes), Transpose(*images, 0, 1), *filters,
               Transpose(Must(Reshape(shares, shape)), 0, 1));
    return Reduce(call, Reduction::kSum, shares, {0}, dw);
  }
  constexpr int64_t kMostGroups = 1 << 16;
  Require(groups <= kMostGroups);
  const int64_t outputs = dw.shape[0] / groups;
  for (int64_t i = 0; i < groups; ++i) {
    FittedConv(call, attributes,
               Transpose(Slice(wide, 1, i * inputs, inputs), 0, 1),
               Transpose(Slice(narrow, 1, i * outputs, outputs), 0, 1),
               Transpose(Slice(dw, 0, i * outputs, outputs), 0, 1));
  }
}

// The input's gradient comes last, so that it is not live beside the input.
void LowerConvolutionBackward(Call& call) {
  const Tensor g = call.In(0);
  const Tensor x = call.In("input");
  const Tensor weight = call.In("weight");
  Require(weight.rank() > 2 && g.rank() == weight.rank() &&
          x.rank() == weight.rank());
  const size_t axes = weight.rank() - 2;
  const bool transposed = call.Flag("transposed");
  Attributes attributes;
  attributes.transposed = !transposed;
  attributes.groups = call.Int("groups");
  attributes.strides = PerAxis(call, "stride", axes, 1);
  attributes.dilations = PerAxis(call, "dilation", axes, 1);
  attributes.pads_before = PerAxis(call, "padding", axes, 0);
  if (const auto bias = WantedGradient(call, 2)) {
    Dims summed = {0};
    for (int64_t i = 2; i < std::ssize(g.shape); ++i) summed.push_back(i);
    Reduce(call, Reduction::kSum, g, summed, *bias);
  }
  if (const auto dw = WantedGradient(call, 1)) {
    Require(dw->shape == weight.shape);
    FilterGradient(call, attributes, transposed ? g : x, transposed ? x : g,
                   *dw);
  }
  if (const auto dx = WantedGradient(call, 0)) {
    Require(dx->shape == x.shape);
    FittedConv(call, std::move(attributes), g, weight, *dx);
  }
}

// Also for an average's backward operator, which has the same attributes.
void EmitPool(Call& call, Attributes attributes, size_t axes) {
  const Tensor y = WithBatch(call.Result(), axes);
  if (call.node().name.contains("backward")) {
    return call.Emit(Op::kPoolBackward, std::move(attributes),
                     {Read(WithBatch(call.In(0), axes)), Write(y)});
  }
  call.Emit(Op::kPool, std::move(attributes),
            {Read(WithBatch(Cast(call, call.In(0), y.dtype), axes)), Write(y),
             call.result_count() > 1 ? Write(WithBatch(call.Result(1), axes))
                                     : Operand()});
}

void Pool(Call& call, Pooling pooling, size_t axes) {
  Attributes attributes;
  attributes.pooling = pooling;
  attributes.window = PerAxis(call, "kernel_size", axes, 0);
  attributes.strides = call.Ints("stride").empty()
                           ? attributes.window
                           : PerAxis(call, "stride", axes, 1);
  attributes.dilations = PerAxis(call, "dilation", axes, 1);
  attributes.pads_before = attributes.pads_after =
      PerAxis(call, "padding", axes, 0);
  EmitPool(call, std::move(attributes), axes);
}

void AveragePool(Call& call, size_t axes) {
  Require(!call.Has("divisor_override"));
  Pool(call,
       call.Flag("count_include_pad", true) ? Pooling::kAverage
                                            : Pooling::kAverageInside,
       axes);
}

void AdaptiveAveragePool(Call& call, size_t axes) {
  Attributes attributes;
  attributes.pooling = Pooling::kAdaptiveAverage;
  EmitPool(call, std::move(attributes), axes);
}

// Only where the windows come out equal.
void AdaptiveMaxPool(Call& call, size_t axes) {
  const Dims wide = WithBatch(call.In(0), axes).shape;
  const Dims narrow = WithBatch(call.Expected(), axes).shape;
  Attributes attributes;
  attributes.pooling = Pooling::kMax;
  for (size_t axis = 2; axis < wide.size(); ++axis) {
    Require(narrow[axis] > 0 && wide[axis] % narrow[axis] == 0);
    attributes.window.push_back(wide[axis] / narrow[axis]);
  }
  attributes.strides = attributes.window;
  attributes.dilations.assign(axes, 1);
  attributes.pads_before = attributes.pads_after = Extents(axes, 0);
  EmitPool(call, std::move(attributes), axes);
}

}  // namespace

void AddWindowRules(Rules& rules) {
  rules.Add("conv1d conv2d conv3d convolution _convolution",
            [](Call& call) { Convolve(call, call.Flag("transposed")); });
  rules.Add("conv_transpose1d conv_transpose2d conv_transpose3d",
            [](Call& call) { Convolve(call, /*transposed=*/true); });
  rules.Add("convolution_backward", LowerConvolutionBackward);
  for (size_t axes = 1; axes <= 3; ++axes) {
    rules.Add(Format("max_pool{0}d max_pool{0}d_with_indices", axes),
              [axes](Call& call) { Pool(call, Pooling::kMax, axes); });
    rules.Add(Format("avg_pool{0}d avg_pool{0}d_backward", axes),
              [axes](Call& call) { AveragePool(call, axes); });
    rules.Add(Format("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d "
                     "_adaptive_avg_pool{0}d_backward",
                     axes),
              [axes](Call& call) { AdaptiveAveragePool(call, axes); });
    rules.Add(Format("adaptive_max_pool{0}d", axes),
              [axes](Call& call) { AdaptiveMaxPool(call, axes); });
  }
}

}  // namespace memplan::pt2
