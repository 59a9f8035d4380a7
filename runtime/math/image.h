// The spatial axes of kConv and kPool, padded at the front to three. Host
// code, shared by the backends.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/math/operands.h"
#include "runtime/math/window.h"

namespace memplan::math {

using Windows = std::array<WindowAxis, kSpatialAxes>;
using SpatialStrides = std::array<int64_t, kSpatialAxes>;

// `taps` is the window's shape; adaptive pooling has none.
inline Windows WindowsOf(const fb::Attributes& attributes, const TensorRef& x,
                         const TensorRef& y, std::span<const int64_t> taps) {
  Windows windows;
  const size_t axes = x.rank() - 2;
  for (size_t i = 0; i < axes; ++i) {
    WindowAxis& axis = windows[kSpatialAxes - axes + i];
    axis.input = x.shape[2 + i];
    axis.output = y.shape[2 + i];
    if (taps.empty()) continue;
    axis.taps = taps[i];
    axis.stride = AsSpan(attributes.strides())[i];
    axis.dilation = AsSpan(attributes.dilations())[i];
    axis.pad_before = AsSpan(attributes.pads_before())[i];
    axis.pad_after = AsSpan(attributes.pads_after())[i];
  }
  return windows;
}

inline Windows ConvWindowsOf(const Call& call) {
  const auto o = call.operands;
  return WindowsOf(*call.attributes, o[ConvOp::kX], o[ConvOp::kY],
                   o[ConvOp::kWeight].shape.subspan(2));
}

inline Windows PoolWindowsOf(const fb::Attributes& attributes,
                             const TensorRef& x, const TensorRef& y) {
  return WindowsOf(attributes, x, y,
                   attributes.pooling() == Pooling::kAdaptiveAverage
                       ? std::span<const int64_t>()
                       : AsSpan(attributes.window()));
}

inline SpatialStrides SpatialStridesOf(const TensorRef& image) {
  SpatialStrides strides{};
  for (size_t axis = 2; axis < image.rank(); ++axis) {
    strides[kSpatialAxes + axis - image.rank()] = StrideOf(image, axis);
  }
  return strides;
}

}  // namespace memplan::math
