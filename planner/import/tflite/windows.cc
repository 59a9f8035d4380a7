#include "planner/import/tflite/windows.h"

#include <algorithm>

#include "planner/import/tflite/model_generated.h"
#include "schema/limits.h"

namespace memplan::tflite {
namespace {

std::optional<Window> WindowWith(const auto& options, size_t axis, int64_t taps,
                                 int64_t dilation) {
  const int64_t stride =
      axis == 1 ? options.stride_height() : options.stride_width();
  const bool same = options.padding() == wire::Padding::kSame;
  if (taps < 1 || taps > INT32_MAX || dilation < 1 || stride < 1 ||
      (!same && options.padding() != wire::Padding::kValid)) {
    return std::nullopt;
  }
  return Window{(taps - 1) * dilation + 1, stride, same, dilation};
}

std::optional<Window> DeclaredWindow(const Model& model, const OperatorInfo& op,
                                     size_t axis) {
  const auto of_filter = [&](const auto* options) -> std::optional<Window> {
    const TensorInfo* filter = model.Input(op, 1);
    if (options == nullptr || filter == nullptr || filter->shape.size() != 4) {
      return std::nullopt;
    }
    return WindowWith(
        *options, axis, filter->shape[axis],
        axis == 1 ? options->dilation_height() : options->dilation_width());
  };
  if (op.Is("CONV_2D")) return of_filter(op.table->options_as_Conv());
  if (op.Is("DEPTHWISE_CONV_2D")) {
    return of_filter(op.table->options_as_DepthwiseConv());
  }
  if (!op.Is("AVERAGE_POOL_2D") && !op.Is("MAX_POOL_2D")) return std::nullopt;
  const wire::Pool* pool = op.table->options_as_Pool();
  if (pool == nullptr) return std::nullopt;
  return WindowWith(
      *pool, axis, axis == 1 ? pool->window_height() : pool->window_width(), 1);
}

}  // namespace

Pads Window::PadsOn(int64_t extent) const {
  const int64_t reached = (ResultsOn(extent) - 1) * stride + span;
  const int64_t pads = same ? std::max<int64_t>(reached - extent, 0) : 0;
  return {pads / 2, pads - pads / 2};
}

int64_t Window::ResultsOn(int64_t extent) const {
  return DivideUp(same ? extent : std::max<int64_t>(extent - span + 1, 0),
                  stride);
}

std::optional<Window> WindowOf(const Model& model, const OperatorInfo& op,
                               size_t axis) {
  const std::optional<Window> window = DeclaredWindow(model, op, axis);
  const TensorInfo* x = model.Input(op, 0);
  if (!window || x == nullptr || op.outputs.size() != 1) return std::nullopt;
  const Dims& y = model.tensors[op.outputs[0]].shape;
  if (x->shape.size() != 4 || y.size() != 4 ||
      window->ResultsOn(x->shape[axis]) != y[axis]) {
    return std::nullopt;
  }
  return window;
}

}  // namespace memplan::tflite
