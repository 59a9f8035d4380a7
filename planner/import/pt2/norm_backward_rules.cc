// The backward operators of layer, RMS, group and batch norm.

#include "planner/build/pointwise.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

// A norm over the last `axes` axes of a view of its input.
struct NormView {
  // Takes the input, or a gradient of its shape, to that view.
  std::function<Tensor(const Tensor&)> of;
  size_t axes = 0;
  // Of weight and bias, with as many axes as the view.
  Dims affine_shape;
};

// Writes the gradients of weight and bias, and returns where that of x goes.
// Until then it holds the products that the weight's gradient sums.
OptionalTensor AffineGradients(AtenCall& call, const NormView& view,
                               const Pointwise& normalized) {
  const Tensor g = view.of(call.In(0));
  OptionalTensor dx = call.Gradient(0);
  if (dx) dx = view.of(*dx);
  Require(view.affine_shape.size() == g.rank());
  Dims summed;
  for (int64_t axis = 0; axis < std::ssize(g.shape); ++axis) {
    if (view.affine_shape[axis] == 1) summed.push_back(axis);
  }
  if (call.node().outputs.size() > 2) {
    if (const auto bias = call.Gradient(2)) {
      call.Reduce(Reduction::kSum, g, summed, *bias);
    }
  }
  if (const auto weight = call.Gradient(1)) {
    const Tensor products = dx ? *dx : call.Temporary(g.dtype, g.shape);
    (normalized * g).Store(call, products);
    call.Reduce(Reduction::kSum, products, summed, *weight);
  }
  return dx;
}

// Of a norm by the input's own statistics, which the forward step saved.
void NormGradients(AtenCall& call, const NormView& view,
                   const OptionalTensor& mean, const Tensor& rstd) {
  const Tensor x = view.of(call.In(1));
  const Dims kept =
      ReducedShape(x.shape, AxesFrom(x.rank() - view.axes, x.rank()));
  Pointwise centered = x;
  if (mean) centered = centered - ViewAs(*mean, kept);
  const OptionalTensor dx =
      AffineGradients(call, view, centered * ViewAs(rstd, kept));
  if (!dx) return;
  NormOptions options{.axes = view.axes,
                      .centered = mean.has_value(),
                      .mean = mean,
                      .rstd = rstd};
  if (call.Has("weight"))
    options.weight = ViewAs(call.In("weight"), view.affine_shape);
  call.NormBackward(view.of(call.In(0)), x, *dx, options);
}

void LowerLayerNormBackward(AtenCall& call) {
  const size_t rank = call.In(1).rank();
  Dims shape = call.Ints("normalized_shape");
  const size_t axes = shape.size();
  Require(axes <= rank);
  shape.insert(shape.begin(), rank - axes, 1);
  NormGradients(call, {[](const Tensor& x) { return x; }, axes, shape},
                call.OptionalIn("mean"), call.In("rstd"));
}

// A layer norm of [C, N, ...] if it used the batch's statistics.
void LowerBatchNormBackward(AtenCall& call) {
  const Dims shape = call.In(1).shape;
  Require(shape.size() >= 2);
  NormView view{[&](const Tensor& x) {
                  Require(x.shape == shape);
                  return Transpose(x, 0, 1);
                },
                shape.size() - 1, Dims(shape.size(), 1)};
  view.affine_shape[0] = shape[1];
  if (call.Flag("train") || call.Flag("update")) {
    // batch_norm_backward calls the reciprocal deviation `save_var`.
    const char* rstd = call.Has("save_var") ? "save_var" : "save_invstd";
    return NormGradients(call, view, call.In("save_mean"), call.In(rstd));
  }
  const auto channels = [&](const char* name) -> Pointwise {
    return ViewAs(call.In(name), view.affine_shape);
  };
  Pointwise scale(Function::kRsqrt,
                  {channels("running_var") + call.Number("eps").real});
  const OptionalTensor dx = AffineGradients(
      call, view, (view.of(call.In(1)) - channels("running_mean")) * scale);
  if (call.Has("weight")) scale = scale * channels("weight");
  if (dx) (scale * view.of(call.In(0))).Store(call, *dx);
}

}  // namespace

void AddNormBackwardRules(Rules& rules) {
  rules.Add("native_layer_norm_backward _fused_rms_norm_backward",
            LowerLayerNormBackward);
  // A layer norm of [N, groups, C / groups, ...].
  rules.Add("native_group_norm_backward", [](AtenCall& call) {
    const int64_t groups = call.Int("group");
    const Dims shape = SplitChannels(call.In(1), groups).shape;
    NormView view{[&](const Tensor& x) { return ViewAs(x, shape); },
                  shape.size() - 2, Dims(shape.size(), 1)};
    view.affine_shape[1] = groups;
    view.affine_shape[2] = shape[2];
    NormGradients(call, view, call.In("mean"), call.In("rstd"));
  });
  rules.Add("native_batch_norm_backward batch_norm_backward",
            LowerBatchNormBackward);
}

}  // namespace memplan::pt2
