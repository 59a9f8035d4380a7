// kPoolBackward at one element of dx. Gathering from the windows over it needs
// no atomics and rounds once.
#pragma once

#include <cstdint>

#include "runtime/math/image.h"
#include "runtime/math/window.h"

namespace memplan::math {

// Trivially copyable, so it can be a CUDA kernel's argument.
class PoolGradient {
 public:
  explicit PoolGradient(const Call& call)
      : g_(call.operands[PoolBackwardOp::kG].data),
        dtype_(call.operands[PoolBackwardOp::kG].dtype),
        pooling_(call.attributes->pooling()) {
    const TensorRef& g = call.operands[PoolBackwardOp::kG];
    const Windows windows =
        PoolWindowsOf(*call.attributes, call.operands[PoolBackwardOp::kDx], g);
    const SpatialStrides strides = SpatialStridesOf(g);
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      windows_[axis] = windows[axis];
      strides_[axis] = strides[axis];
    }
  }

  // `plane` is an offset in g, and `place` counts dx's plane in C order.
  template <typename T>
  MEMPLAN_HOST_DEVICE T At(int64_t plane, int64_t place) const {
    const int64_t row = place / windows_[2].input;
    const int64_t depth = row / windows_[1].input;
    T sum = 0;
    ForEachWindow(0, depth, [&](int64_t d, int64_t deep) {
      ForEachWindow(
          1, row - depth * windows_[1].input, [&](int64_t h, int64_t high) {
            ForEachWindow(
                2, place - row * windows_[2].input,
                [&](int64_t w, int64_t wide) {
                  sum += Load<T>(dtype_, g_, plane + d + h + w) /
                         (static_cast<T>(deep * high) * static_cast<T>(wide));
                });
          });
    });
    return sum;
  }

 private:
  // Calls visit(offset in g, divisor) for the windows that hold `place`.
  template <typename Visitor>
  MEMPLAN_HOST_DEVICE void ForEachWindow(int axis, int64_t place,
                                         Visitor visit) const {
    const WindowAxis& window = windows_[axis];
    const bool adaptive = pooling_ == Pooling::kAdaptiveAverage;
    const Interval outputs =
        adaptive ? window.AdaptiveOutputs(place) : window.Outputs(place);
    for (int64_t i = outputs.begin; i < outputs.end; ++i) {
      const int64_t from_origin = place + window.pad_before - i * window.stride;
      if (window.dilation > 1 && from_origin % window.dilation != 0) continue;
      visit(i * strides_[axis], pooling_ == Pooling::kAverage
                                    ? window.PaddedTaps(i)
                                    : window.Inputs(pooling_, i).count);
    }
  }

  const void* g_;
  DType dtype_;
  Pooling pooling_;
  WindowAxis windows_[kSpatialAxes];
  int64_t strides_[kSpatialAxes] = {};
};

}  // namespace memplan::math
