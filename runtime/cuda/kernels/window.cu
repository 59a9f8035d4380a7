// kPool, and kConv for what cuDNN refuses: a thread for each result.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/image.h"
#include "runtime/math/quantized.h"
#include "runtime/math/reduction.h"

namespace memplan::cuda {
namespace {

using math::kSpatialAxes;

// The walkers over y: its offset, and then its coordinates.
enum : int { kOffset, kSample, kChannel, kSpatial };
constexpr int kWalkers = kSpatial + kSpatialAxes;
using Place = math::Offsets<kWalkers>;

Packs<kWalkers> PlacesOf(const TensorRef& y) {
  // A view that has stride one along one axis alone has that coordinate as its
  // offset.
  std::array<std::array<int64_t, kMaxRank>, kWalkers> strides{};
  std::array<TensorRef, kWalkers> counters;
  math::Walkers<kWalkers> tensors{&y};
  for (size_t axis = 0; axis < y.rank(); ++axis) {
    const size_t i = axis < 2 ? kSample + axis : kWalkers + axis - y.rank();
    strides[i][axis] = 1;
    counters[i] = y;
    counters[i].strides = std::span(strides[i]).first(y.rank());
    tensors[i] = &counters[i];
  }
  return {math::MemoryOrderSpace<kWalkers>(tensors), 1};
}

// An image or a filter: two leading axes and three spatial ones.
struct Image {
  explicit Image(const TensorRef& tensor)
      : elements(tensor),
        leading{math::StrideOf(tensor, 0), math::StrideOf(tensor, 1)} {
    std::ranges::copy(math::SpatialStridesOf(tensor), spatial);
  }

  __device__ __forceinline__ int64_t Offset(int64_t first, int64_t second,
                                            int64_t d, int64_t h,
                                            int64_t w) const {
    return first * leading[0] + second * leading[1] + d * spatial[0] +
           h * spatial[1] + w * spatial[2];
  }

  Elements elements;
  int64_t leading[2];
  int64_t spatial[kSpatialAxes] = {};
};

struct Geometry {
  Geometry(const TensorRef& input, const TensorRef& result,
           const math::Windows& windows)
      : places(PlacesOf(result)), x(input), y(result) {
    std::ranges::copy(windows, axes);
  }

  Packs<kWalkers> places;
  Image x;
  Elements y;
  math::WindowAxis axes[kSpatialAxes];
};

struct ConvArguments {
  Geometry geometry;
  Image weight;
  Elements bias;
  int64_t bias_stride;
  int64_t group_inputs;
  int64_t group_outputs;
  bool transposed;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ConvKernel(const ConvArguments a) {
  const Geometry& g = a.geometry;
  ForEachIndex(g.places.count(), [&](int64_t index) {
    const Place at = g.places.At(index).offsets;
    const auto pair = [&](int axis, int64_t tap) {
      const int64_t place = at[kSpatial + axis];
      return g.axes[axis].Pairs(tap, {place, place + 1}, a.transposed);
    };
    const int64_t first_input = at[kChannel] / a.group_outputs * a.group_inputs;
    const int64_t filter = a.transposed ? first_input : at[kChannel];
    const int64_t plane = a.transposed ? at[kChannel] % a.group_outputs : 0;
    const int64_t weight_step =
        a.transposed ? a.weight.leading[0] : a.weight.leading[1];
    T sum = 0;
    for (int64_t i = 0; i < g.axes[0].taps; ++i) {
      const math::TapPairs d = pair(0, i);
      for (int64_t j = 0; d.count > 0 && j < g.axes[1].taps; ++j) {
        const math::TapPairs h = pair(1, j);
        for (int64_t k = 0; h.count > 0 && k < g.axes[2].taps; ++k) {
          const math::TapPairs w = pair(2, k);
          if (w.count == 0) continue;
          const int64_t x =
              g.x.Offset(at[kSample], first_input, d.input, h.input, w.input);
          const int64_t weight = a.weight.Offset(filter, plane, i, j, k);
          for (int64_t c = 0; c < a.group_inputs; ++c) {
            sum += g.x.elements.Get<T>(x + c * g.x.leading[1]) *
                   a.weight.elements.Get<T>(weight + c * weight_step);
          }
        }
      }
    }
    if (a.bias.present()) sum += a.bias.Get<T>(at[kChannel] * a.bias_stride);
    g.y.Set(at[kOffset], sum);
  });
}

struct PoolArguments {
  Geometry geometry;
  Image indices;
  Pooling pooling;
};

// Calls visit(value, place in the plane) for the window of a result, in C
// order. Returns what an average divides by.
template <typename Stored, typename Visitor>
__device__ __forceinline__ double ForEachInput(const PoolArguments& a,
                                               const Place& at, Visitor visit) {
  const Geometry& g = a.geometry;
  math::Progression inputs[kSpatialAxes];
  double divisor = 1;
  MEMPLAN_UNROLLED
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    const int64_t place = at[kSpatial + axis];
    inputs[axis] = g.axes[axis].Inputs(a.pooling, place);
    divisor *= static_cast<double>(a.pooling == Pooling::kAverage
                                       ? g.axes[axis].PaddedTaps(place)
                                       : inputs[axis].count);
  }
  const Stored* x = g.x.elements.As<Stored>();
  MEMPLAN_ROLLED
  for (int64_t i = 0; i < inputs[0].count; ++i) {
    const int64_t d = inputs[0].first + i * inputs[0].step;
    MEMPLAN_ROLLED
    for (int64_t j = 0; j < inputs[1].count; ++j) {
      const int64_t h = inputs[1].first + j * inputs[1].step;
      for (int64_t k = 0; k < inputs[2].count; ++k) {
        const int64_t w = inputs[2].first + k * inputs[2].step;
        visit(math::Cast<math::Widened<Stored>>(
                  x[g.x.Offset(at[kSample], at[kChannel], d, h, w)]),
              (d * g.axes[1].input + h) * g.axes[2].input + w);
      }
    }
  }
  return divisor;
}

template <typename Stored>
__global__ void __launch_bounds__(kBlockThreads)
    PoolKernel(const PoolArguments a) {
  using T = math::Widened<Stored>;
  const Geometry& g = a.geometry;
  ForEachIndex(g.places.count(), [&](int64_t index) {
    const Place at = g.places.At(index).offsets;
    T result = -T(INFINITY);
    if (a.pooling == Pooling::kMax) {
      // 0 for a window that holds only padding, so that it can still index.
      int64_t first = 0;
      bool any = false;
      ForEachInput<Stored>(a, at, [&](T value, int64_t place) {
        if (any && !math::Beats(value, result, true)) return;
        any = true;
        result = value;
        first = place;
      });
      if (a.indices.elements.present()) {
        a.indices.elements.As<int64_t>()[a.indices.Offset(
            at[kSample], at[kChannel], at[kSpatial], at[kSpatial + 1],
            at[kSpatial + 2])] = first;
      }
    } else {
      double sum = 0;
      const double divisor =
          ForEachInput<Stored>(a, at, [&](T value, int64_t) { sum += value; });
      result = static_cast<T>(divisor == 0 ? 0 : sum / divisor);
    }
    g.y.As<Stored>()[at[kOffset]] = math::Cast<Stored>(result);
  });
}

template <typename Stored>
__global__ void __launch_bounds__(kBlockThreads)
    IntegerPoolKernel(const PoolArguments a) {
  const Geometry& g = a.geometry;
  ForEachIndex(g.places.count(), [&](int64_t index) {
    const Place at = g.places.At(index).offsets;
    int64_t largest = std::numeric_limits<Stored>::min();
    int64_t sum = 0;
    const double divisor =
        ForEachInput<Stored>(a, at, [&](int64_t value, int64_t) {
          largest = math::Maximum(largest, value);
          sum += value;
        });
    g.y.As<Stored>()[at[kOffset]] = static_cast<Stored>(
        a.pooling == Pooling::kMax
            ? largest
            : math::RoundedAverage(sum, math::Cast<int64_t>(divisor)));
  });
}

}  // namespace

Status Conv(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[ConvOp::kX];
  const TensorRef& weight = call.operands[ConvOp::kWeight];
  const TensorRef& bias = call.operands[ConvOp::kBias];
  const TensorRef& y = call.operands[ConvOp::kY];
  const int64_t groups = call.attributes->groups();
  const ConvArguments a{{x, y, math::ConvWindowsOf(call)},
                        Image(weight),
                        Elements(bias),
                        math::StrideOf(bias, 0),
                        x.shape[1] / groups,
                        y.shape[1] / groups,
                        call.attributes->transposed()};
  return LaunchThreads(
      math::HasDoubles(call) ? ConvKernel<double> : ConvKernel<float>,
      a.geometry.places.count(), context, a);
}

Status Pool(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[PoolOp::kX];
  const TensorRef& y = call.operands[PoolOp::kY];
  const PoolArguments a{{x, y, math::PoolWindowsOf(*call.attributes, x, y)},
                        Image(call.operands[PoolOp::kIndices]),
                        call.attributes->pooling()};
  const auto launch = [&](void (*kernel)(PoolArguments)) {
    return LaunchThreads(kernel, a.geometry.places.count(), context, a);
  };
  // Not VisitFloat, whose visitor nvcc would also compile for the device.
  switch (x.dtype) {
    case DType::kI8:
      return launch(IntegerPoolKernel<int8_t>);
    case DType::kU8:
      return launch(IntegerPoolKernel<uint8_t>);
    case DType::kI16:
      return launch(IntegerPoolKernel<int16_t>);
    case DType::kF16:
      return launch(PoolKernel<math::Half>);
    case DType::kBF16:
      return launch(PoolKernel<math::BFloat16>);
    case DType::kF32:
      return launch(PoolKernel<float>);
    default:
      return launch(PoolKernel<double>);
  }
}

}  // namespace memplan::cuda
