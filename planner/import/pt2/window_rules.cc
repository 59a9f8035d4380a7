// Convolutions and pools.

#include <string>

#include "planner/import/pt2/emit.h"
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

void EmitPool(Call& call, Attributes attributes, size_t axes) {
  const Tensor y = WithBatch(call.Result(), axes);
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
  for (size_t axes = 1; axes <= 3; ++axes) {
    rules.Add(Format("max_pool{0}d max_pool{0}d_with_indices", axes),
              [axes](Call& call) { Pool(call, Pooling::kMax, axes); });
    rules.Add(Format("avg_pool{0}d", axes),
              [axes](Call& call) { AveragePool(call, axes); });
    rules.Add(Format("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", axes),
              [axes](Call& call) { AdaptiveAveragePool(call, axes); });
    rules.Add(Format("adaptive_max_pool{0}d", axes),
              [axes](Call& call) { AdaptiveMaxPool(call, axes); });
  }
}

}  // namespace memplan::pt2
