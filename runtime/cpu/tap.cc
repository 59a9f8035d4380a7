#include "runtime/cpu/tap.h"

#include <span>
#include <type_traits>

#include "runtime/cpu/vectorised.h"

namespace memplan::cpu {
namespace {

// A Step of zero stands for the steps given, and the others for an input step
// known to the compiler, with neighbouring positions.
template <bool Adds, int Step, typename Stored, typename T, typename Stretch>
MEMPLAN_VECTORISED void ReadStretches(std::span<const Stretch> stretches,
                                      int64_t position_step,
                                      int64_t offset_step, const int32_t* keep,
                                      const Stored* plane, T weight, T* sums) {
  const auto take = [=](T& to, Stored from, bool kept) {
    if constexpr (Adds) {
      const T product = weight * math::Cast<T>(from);
      to += kept ? product : 0;
    } else {
      to = kept ? math::Cast<T>(from) : 0;
    }
  };
  for (const Stretch& stretch : stretches) {
    const Stored* x = plane + stretch.offset;
    T* y = sums + stretch.position;
    const int64_t count = stretch.count;
    if constexpr (Step == 1) {
      const int32_t* kept = keep + stretch.position;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) take(y[i], x[i], kept[i] != 0);
    } else if constexpr (Step == 2) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) take(y[i], x[2 * i], true);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        take(y[i * position_step], x[i * offset_step], true);
      }
    }
  }
}

}  // namespace

Tap::Tap(const ConvGeometry& geometry, int64_t tap, math::Interval positions) {
  const auto& [depth, height, width] = geometry.windows;
  const SpatialStrides& strides = geometry.x_strides;
  const bool transposed = geometry.transposed;
  position_step_ = transposed ? width.stride : 1;
  offset_step_ = strides[2] * (transposed ? 1 : width.stride);
  const bool may_merge =
      geometry.dense_planes && position_step_ == 1 && offset_step_ == 1;
  keep_.fill(1);

  const int64_t width_tap = TakeDigit(tap, width.taps);
  const int64_t height_tap = TakeDigit(tap, height.taps);
  int64_t d = positions.begin;
  int64_t w = TakeDigit(d, width.output);
  int64_t h = TakeDigit(d, height.output);
  for (int64_t done = 0; done < positions.size(); w = 0) {
    const int64_t count = std::min(width.output - w, positions.size() - done);
    const auto layer = depth.Pairs(tap, {d, d + 1}, transposed);
    const auto row = height.Pairs(height_tap, {h, h + 1}, transposed);
    const auto pairs = width.Pairs(width_tap, {w, w + count}, transposed);
    if (layer.count > 0 && row.count > 0 && pairs.count > 0) {
      Add({.position = done + pairs.output - w,
           .offset = layer.input * strides[0] + row.input * strides[1] +
                     pairs.input * strides[2],
           .count = pairs.count},
          may_merge);
    }
    done += count;
    if (++h == height.output) {
      h = 0;
      ++d;
    }
  }
}

void Tap::Add(Stretch stretch, bool may_merge) {
  if (may_merge && stretch_count_ > 0) {
    Stretch& last = stretches_[stretch_count_ - 1];
    if (stretch.position - last.position == stretch.offset - last.offset) {
      std::fill(keep_.begin() + last.position + last.count,
                keep_.begin() + stretch.position, 0);
      last.count = stretch.position + stretch.count - last.position;
      return;
    }
  }
  stretches_[stretch_count_++] = stretch;
}

template <bool Adds, typename T>
void Tap::Apply(const Row& plane, T weight, T* sums) const {
  const auto stretches = std::span(stretches_).first(stretch_count_);
  math::VisitFloat(plane.dtype, [&](auto zero) {
    using Stored = decltype(zero);
    auto read = ReadStretches<Adds, 0, Stored, T, Stretch>;
    if (position_step_ == 1 && offset_step_ == 1) {
      read = ReadStretches<Adds, 1, Stored, T, Stretch>;
    }
    if constexpr (std::is_same_v<Stored, T>) {
      if (position_step_ == 1 && offset_step_ == 2) {
        read = ReadStretches<Adds, 2, Stored, T, Stretch>;
      }
    }
    read(stretches, position_step_, offset_step_, keep_.data(),
         reinterpret_cast<const Stored*>(plane.data), weight, sums);
  });
}

template <typename T>
void Tap::Accumulate(const Row& plane, T weight, T* sums) const {
  Apply<true>(plane, weight, sums);
}

template <typename T>
void Tap::Gather(const Row& plane, T* values) const {
  Apply<false, T>(plane, 1, values);
}

template void Tap::Gather(const Row&, float*) const;
template void Tap::Gather(const Row&, double*) const;
template void Tap::Accumulate(const Row&, float, float*) const;
template void Tap::Accumulate(const Row&, double, double*) const;

}  // namespace memplan::cpu
