// Convolutions and pools, and their backward operators.

#include <algorithm>

#include "planner/build/resize.h"
#include "planner/import/pt2/rules.h"
#include "schema/limits.h"

namespace memplan::pt2 {
namespace {

using Extents = std::vector<int64_t>;

// One value for each spatial axis; a single value stands for all.
Extents PerAxis(const AtenCall& call, Key key, size_t axes, int64_t fallback) {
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

WindowOptions WindowOf(const AtenCall& call, size_t axes) {
  const bool named = call.node().overload == "padding";
  const Extents pads =
      named ? Extents(axes, 0) : PerAxis(call, "padding", axes, 0);
  return {.strides = PerAxis(call, "stride", axes, 1),
          .dilations = PerAxis(call, "dilation", axes, 1),
          .pads_before = pads,
          .pads_after = pads};
}

void Convolve(AtenCall& call, bool transposed) {
  const DType dtype = call.Expected().dtype;
  const Tensor weight = call.Cast(call.In("weight"), dtype);
  Require(weight.rank() > 2);
  const size_t axes = weight.rank() - 2;
  WindowOptions window = WindowOf(call, axes);
  const bool same = call.node().overload == "padding" &&
                    call.Text("padding", "valid") == "same";
  const Extents extra = PerAxis(call, "output_padding", axes, 0);
  for (size_t i = 0; i < axes; ++i) {
    if (transposed) window.pads_after[i] -= extra[i];
    if (!same) continue;
    Require(weight.shape[i + 2] <= INT32_MAX);
    const int64_t total = window.dilations[i] * (weight.shape[i + 2] - 1);
    window.pads_before[i] = total / 2;
    window.pads_after[i] = total - total / 2;
  }
  OptionalTensor bias = call.OptionalIn("bias");
  if (bias) bias = call.Cast(*bias, dtype);
  call.Conv(WithBatch(call.Cast(call.In(0), dtype), axes), weight,
            WithBatch(call.Result(), axes),
            {window, bias, call.Int("groups", 1), transposed});
}

// One convolution, whose pads after are whatever gives y its shape.
void FittedConv(AtenCall& call, ConvOptions options, Tensor x,
                const Tensor& weight, const Tensor& y) {
  WindowOptions& window = options.window;
  window.pads_after.clear();
  for (size_t axis = 2; axis < x.rank(); ++axis) {
    const int64_t wide = (options.transposed ? y : x).shape[axis];
    const int64_t narrow = (options.transposed ? x : y).shape[axis];
    Require(std::max(narrow, weight.shape[axis]) <= INT32_MAX / 2);
    int64_t after = (narrow - 1) * window.strides[axis - 2] +
                    (weight.shape[axis] - 1) * window.dilations[axis - 2] + 1 -
                    window.pads_before[axis - 2] - wide;
    if (after < 0 && !options.transposed) {
      Require(wide + after > 0);
      x.shape[axis] += std::exchange(after, 0);
    }
    window.pads_after.push_back(after);
  }
  call.Conv(x, weight, y, options);
}

// The weight's gradient for a convolution from `wide` to `narrow`: `narrow`
// slides over `wide`, with the batch as channels and stride and dilation
// exchanged.
void FilterGradient(AtenCall& call, ConvOptions options, const Tensor& wide,
                    const Tensor& narrow, const Tensor& dw) {
  const int64_t groups = std::exchange(options.groups, 1);
  const int64_t batch = wide.shape[0];
  const int64_t inputs = dw.shape[1];
  Require(groups > 0 && groups <= wide.shape[1] && narrow.shape[0] == batch &&
          wide.shape[1] / groups == inputs && narrow.shape[1] == dw.shape[0] &&
          dw.shape[0] % groups == 0);
  options.transposed = false;
  std::swap(options.window.strides, options.window.dilations);
  const auto regroup = [](const Tensor& x, int64_t first, int64_t second) {
    Dims shape = x.shape;
    shape[0] = first;
    shape[1] = second;
    return Reshape(x, shape);
  };
  // Many groups would be many steps. Their filters are small, so one step finds
  // each image's share, as a group of its own, and another sums the shares.
  constexpr int64_t kMaxGroupSteps = 32;
  const auto images = regroup(wide, batch * groups, inputs);
  const auto filters = regroup(narrow, batch * dw.shape[0], 1);
  if (groups > kMaxGroupSteps && batch > 0 && images && filters) {
    const Tensor shares =
        call.Temporary(AccumulatorType(dw.dtype), WithAxis(dw.shape, 0, batch));
    Dims shape = dw.shape;
    shape[0] *= batch;
    options.groups = batch * groups;
    FittedConv(call, options, Transpose(*images, 0, 1), *filters,
               Transpose(ViewAs(shares, shape), 0, 1));
    return call.Reduce(Reduction::kSum, shares, {0}, dw);
  }
  constexpr int64_t kMaxGroups = 1 << 16;
  Require(groups <= kMaxGroups);
  const int64_t outputs = dw.shape[0] / groups;
  for (int64_t i = 0; i < groups; ++i) {
    FittedConv(call, options,
               Transpose(Slice(wide, 1, i * inputs, inputs), 0, 1),
               Transpose(Slice(narrow, 1, i * outputs, outputs), 0, 1),
               Transpose(Slice(dw, 0, i * outputs, outputs), 0, 1));
  }
}

// The input's gradient comes last, so that it is not live beside the input.
void LowerConvolutionBackward(AtenCall& call) {
  const Tensor g = call.In(0);
  const Tensor x = call.In("input");
  const Tensor weight = call.In("weight");
  Require(weight.rank() > 2 && g.rank() == weight.rank() &&
          x.rank() == weight.rank());
  const bool transposed = call.Flag("transposed");
  const ConvOptions options{.window = WindowOf(call, weight.rank() - 2),
                            .groups = call.Int("groups"),
                            .transposed = !transposed};
  if (const auto bias = call.Gradient(2)) {
    Dims summed = AxesFrom(1, g.rank());
    summed[0] = 0;
    call.Reduce(Reduction::kSum, g, summed, *bias);
  }
  if (const auto dw = call.Gradient(1)) {
    Require(dw->shape == weight.shape);
    FilterGradient(call, options, transposed ? g : x, transposed ? x : g, *dw);
  }
  if (const auto dx = call.Gradient(0)) {
    Require(dx->shape == x.shape);
    FittedConv(call, options, g, weight, *dx);
  }
}

// Also for an average's backward operator, which has the same attributes.
void PoolOver(AtenCall& call, Pooling pooling, const WindowOptions& window,
              size_t axes) {
  const Tensor y = WithBatch(call.Result(), axes);
  if (call.node().name.contains("backward")) {
    return call.PoolBackward(pooling, WithBatch(call.In(0), axes), y, window);
  }
  OptionalTensor indices;
  if (call.result_count() > 1) indices = WithBatch(call.Result(1), axes);
  call.Pool(pooling, WithBatch(call.Cast(call.In(0), y.dtype), axes), y, window,
            indices);
}

void Pool(AtenCall& call, Pooling pooling, size_t axes) {
  WindowOptions window = WindowOf(call, axes);
  window.size = PerAxis(call, "kernel_size", axes, 0);
  if (call.Ints("stride").empty()) window.strides = window.size;
  PoolOver(call, pooling, window, axes);
}

void AveragePool(AtenCall& call, size_t axes) {
  Require(!call.Has("divisor_override"));
  Pool(call,
       call.Flag("count_include_pad", true) ? Pooling::kAverage
                                            : Pooling::kAverageInside,
       axes);
}

// The places of an adaptive pool's windows, one window after another. A shorter
// one repeats its last place.
std::vector<int32_t> AdaptiveWindows(int64_t from, int64_t to) {
  Require(from > 0 && std::max(from, to) <= kMaxResizedExtent);
  const auto begin = [&](int64_t i) { return i * from / to; };
  const auto end = [&](int64_t i) { return DivideUp((i + 1) * from, to); };
  int64_t size = 0;
  for (int64_t i = 0; i < to; ++i) size = std::max(size, end(i) - begin(i));
  std::vector<int32_t> places;
  for (int64_t i = 0; i < to; ++i) {
    for (int64_t k = 0; k < size; ++k) {
      places.push_back(
          static_cast<int32_t>(std::min(begin(i) + k, end(i) - 1)));
    }
  }
  return places;
}

// Windows that are unequal or overlap are first laid side by side.
void AdaptiveMaxPool(AtenCall& call, size_t axes) {
  const Tensor x = WithBatch(call.In(0), axes);
  const Tensor y = WithBatch(call.Result(), axes);
  WindowOptions window = WindowOf(call, axes);
  std::vector<AxisSources> uneven;
  Dims shape = x.shape;
  for (size_t axis = 2; axis < x.rank(); ++axis) {
    Require(y.shape[axis] > 0);
    if (shape[axis] % y.shape[axis] != 0) {
      uneven.push_back({axis, AdaptiveWindows(shape[axis], y.shape[axis])});
      shape[axis] = std::ssize(uneven.back().places);
    }
    window.size.push_back(shape[axis] / y.shape[axis]);
  }
  window.strides = window.size;
  if (uneven.empty()) return PoolOver(call, Pooling::kMax, window, axes);
  const auto laid_out = [&](const Tensor& image) {
    shape[0] = image.shape[0];
    shape[1] = image.shape[1];
    Tensor windows = call.Temporary(image.dtype, shape);
    PickAlongAxes(call, call.importer().graph(), image, uneven, windows);
    return windows;
  };
  const Tensor found = call.Temporary(DType::kI64, y.shape);
  call.Pool(Pooling::kMax, laid_out(x), y, window, found);
  // The places in a plane of the input, laid out in the same way.
  const Tensor places = laid_out(call.Iota(ReducedShape(x.shape, {0, 1})));
  call.Gather(SlicesAt(ViewAs(places, {ElementCount(places.shape)}), 0, found),
              WithBatch(call.Result(1), axes));
}

}  // namespace

void AddWindowRules(Rules& rules) {
  rules.Add("conv1d conv2d conv3d convolution _convolution",
            [](AtenCall& call) { Convolve(call, call.Flag("transposed")); });
  rules.Add("conv_transpose1d conv_transpose2d conv_transpose3d", Convolve,
            /*transposed=*/true);
  rules.Add("convolution_backward", LowerConvolutionBackward);
  for (size_t axes = 1; axes <= 3; ++axes) {
    rules.Add(Format("max_pool{0}d max_pool{0}d_with_indices", axes), Pool,
              Pooling::kMax, axes);
    rules.Add(Format("avg_pool{0}d avg_pool{0}d_backward", axes), AveragePool,
              axes);
    rules.Add(Format("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d "
                     "_adaptive_avg_pool{0}d_backward",
                     axes),
              PoolOver, Pooling::kAdaptiveAverage, WindowOptions(), axes);
    rules.Add(Format("adaptive_max_pool{0}d", axes), AdaptiveMaxPool, axes);
  }
}

}  // namespace memplan::pt2
