// Dividing operands among threads. A pack is a few neighbours along the
// innermost axis, which one thread handles. The division follows from shapes
// and strides alone, so no result depends on an address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "runtime/cuda/kernels/launch.cuh"
#include "runtime/math/operands.h"

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define MEMPLAN_UNROLLED _Pragma("unroll")
#define MEMPLAN_ROLLED _Pragma("unroll 1")
#else
#define MEMPLAN_UNROLLED
#define MEMPLAN_ROLLED
#endif

namespace memplan::cuda {

// A kernel that also names its blocks for a multiprocessor does so to keep the
// compiler from spilling registers for the sake of more.
inline constexpr int kBlockThreads = 256;

// A GPU has no instruction for integer division, so numbers below 2^31 are
// multiplied by a reciprocal (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;

  // Requires value > 0.
  explicit Divisor(int64_t value) : value_(value) {
    while (shift_ < 31 && (int64_t{1} << shift_) < value) ++shift_;
    const int64_t excess = (int64_t{1} << shift_) - value;
    if (excess > 0) magic_ = static_cast<uint32_t>((excess << 32) / value + 1);
  }

  __host__ __device__ int64_t value() const { return value_; }

  // Requires n >= 0.
  __device__ __forceinline__ int64_t Divide(int64_t n) const {
    if (n > INT32_MAX) return n / value_;
    const auto narrow = static_cast<uint32_t>(n);
    return (__umulhi(narrow, magic_) + narrow) >> shift_;
  }

 private:
  int64_t value_ = 1;
  uint32_t magic_ = 0;
  uint32_t shift_ = 0;
};

// `count` elements of one operand, `step` apart.
struct Strip {
  int64_t offset = 0;
  int64_t step = 0;
  int count = 0;
};

template <int N>
struct Pack {
  math::Offsets<N> offsets;
  math::Offsets<N> steps;
  int count = 0;

  __device__ __forceinline__ Strip operator[](int walker) const {
    return {offsets[walker], steps[walker], count};
  }
};

// An IndexSpace cut into packs of at most `width` elements.
template <int N>
class Packs {
 public:
  Packs() = default;

  Packs(const math::IndexSpace<N>& space, int width)
      : length_(space.shape[space.rank - 1]),
        steps_(space.inner_strides()),
        width_(width) {
    if (space.count == 0) return;
    rank_ = space.rank;
    for (int i = 1; i < rank_; ++i) {
      const int axis = rank_ - 1 - i;
      axes_[i] = {Divisor(space.shape[axis]), space.strides[axis]};
    }
    axes_[0].extent = Divisor(DivideUp(length_, width));
    axes_[0].strides.Advance(steps_, std::min<int64_t>(width, length_));
    count_ = space.count / length_ * axes_[0].extent.value();
  }

  // If `walker` is contiguous along another axis than the packs, numbers the
  // packs along that one first, so that a warp's reads of it coalesce.
  void CoalesceFor(int walker) {
    if (std::abs(steps_[walker]) <= 1) return;
    for (int i = 1; i < rank_; ++i) {
      if (axes_[i].strides[walker] != 1) continue;
      std::rotate(axes_, axes_ + i, axes_ + i + 1);
      packed_axis_ = 1;
      return;
    }
  }

  __host__ __device__ int64_t count() const { return count_; }

  __device__ int64_t step(int walker) const { return steps_[walker]; }

  // Requires 0 <= index < count().
  __device__ __forceinline__ Pack<N> At(int64_t index) const {
    Pack<N> pack;
    pack.steps = steps_;
    MEMPLAN_ROLLED
    for (int i = 0; i < rank_; ++i) {
      const Axis& axis = axes_[i];
      const int64_t rest = i + 1 < rank_ ? axis.extent.Divide(index) : 0;
      const int64_t place = index - rest * axis.extent.value();
      pack.offsets.Advance(axis.strides, place);
      if (i == packed_axis_) {
        const int64_t left = length_ - place * width_;
        pack.count = left < width_ ? static_cast<int>(left) : width_;
      }
      index = rest;
    }
    return pack;
  }

  // The place in the space of a pack's first element, unless CoalesceFor has
  // renumbered them.
  __device__ __forceinline__ int64_t PlaceOf(int64_t index) const {
    const int64_t row = axes_[0].extent.Divide(index);
    return row * length_ + (index - row * axes_[0].extent.value()) * width_;
  }

 private:
  struct Axis {
    Divisor extent;
    math::Offsets<N> strides;
  };

  int64_t count_ = 0;
  int64_t length_ = 0;
  math::Offsets<N> steps_;
  int width_ = 1;
  int rank_ = 0;
  int packed_axis_ = 0;
  Axis axes_[kMaxRank];  // Fastest first.
};

// Shares [0, count) among the threads of a grid of kBlockThreads-wide blocks.
template <typename Visitor>
__device__ __forceinline__ void ForEachIndex(int64_t count, Visitor visit) {
  const int64_t threads = int64_t{gridDim.x} * kBlockThreads;
  MEMPLAN_ROLLED
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count;
       i += threads) {
    visit(i);
  }
}

template <typename Arguments>
Status LaunchThreads(void (*kernel)(Arguments), int64_t threads,
                     const Context& context,
                     const Arguments& arguments) noexcept {
  if (threads == 0) return {};
  return Launch(kernel, DivideUp(threads, kBlockThreads), kBlockThreads,
                context, arguments);
}

}  // namespace memplan::cuda
