// Kernels that reduce lines of elements. A group of neighbouring threads, from
// one to a whole block, takes each line, and its threads take the line's packs
// in turn. A line is never split between blocks.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/math/reduction.h"

namespace memplan::cuda {

template <int N>
struct Lines {
  Lines() = default;

  // Walker 0 is the one that is reduced.
  explicit Lines(const math::LineSpaces<N>& spaces,
                 int most_threads = kBlockThreads)
      : starts(spaces.outer, 1),
        packs(spaces.inner, kPackWidth),
        length(spaces.inner.count) {
    const auto& [outer, inner] = spaces;
    // Where lines lie side by side, a thread for each reads them coalesced.
    constexpr int64_t kShortLine = 256;
    constexpr int64_t kManyLines = 4096;
    if (std::abs(inner.inner_strides()[0]) > 1 &&
        outer.inner_strides()[0] == 1 &&
        (length <= kShortLine || outer.count >= kManyLines)) {
      return;
    }
    // Several packs a thread pay for combining, once the device is full.
    constexpr int64_t kFullDevice = 1 << 17;
    while ((1 << group_shift) < most_threads) {
      const int64_t packs_each = threads() >= kFullDevice ? 4 : 1;
      if (packs_each << group_shift >= packs.count()) break;
      ++group_shift;
    }
  }

  __host__ __device__ int64_t threads() const {
    return starts.count() << group_shift;
  }

  Packs<N> starts;
  Packs<N> packs;
  int64_t length = 0;
  int group_shift = 0;  // A group has 2^group_shift threads.
};

using math::Moments;

// One thread's part in one line. Every thread of the block must make the same
// calls to Combine, Fold and MomentsOf, so groups past the last line exist too,
// and have no packs.
template <int N>
class ThreadGroup {
 public:
  __device__ __forceinline__ ThreadGroup(const Lines<N>& lines, int64_t thread)
      : packs_(lines.packs),
        length_(lines.length),
        size_(1 << lines.group_shift),
        member_(static_cast<int>(thread & (size_ - 1))),
        has_line_(thread < lines.threads()) {
    if (has_line_)
      start_ = lines.starts.At(thread >> lines.group_shift).offsets;
  }

  __device__ int size() const { return size_; }
  __device__ int member() const { return member_; }
  // True in one thread for each line.
  __device__ bool leads() const { return has_line_ && member_ == 0; }
  __device__ int64_t start(int walker) const { return start_[walker]; }

  __device__ __forceinline__ bool HasPack(int64_t index) const {
    return has_line_ && index < packs_.count();
  }

  __device__ __forceinline__ Pack<N> PackAt(int64_t index) const {
    Pack<N> pack = packs_.At(index);
    pack.offsets.Advance(start_, 1);
    return pack;
  }

  // Calls visit(pack, its index). A thread gets the same packs in every pass,
  // so it may overwrite those that it has read.
  template <typename Visitor>
  __device__ __forceinline__ void ForEachPack(Visitor visit) const {
    MEMPLAN_ROLLED
    for (int64_t i = member_; HasPack(i); i += size_) visit(PackAt(i), i);
  }

  // Gives each member the combination of all their values.
  template <Reduction R, typename T>
  __device__ __forceinline__ T Combine(T value) const {
    using Reducer = math::Reducer<R, T>;
    for (int distance = 1; distance < size_ && distance < kWarp;
         distance *= 2) {
      value =
          Reducer::Combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    if (size_ <= kWarp) return value;
    __shared__ T of_warp[kBlockThreads / kWarp];
    const int thread = static_cast<int>(threadIdx.x);
    if (thread % kWarp == 0) of_warp[thread / kWarp] = value;
    __syncthreads();
    const int first = (thread - member_) / kWarp;
    value = of_warp[first];
    for (int i = 1; i < size_ / kWarp; ++i) {
      value = Reducer::Combine(value, of_warp[first + i]);
    }
    __syncthreads();
    return value;
  }

  // Reduces map(x) over the line. Packs are computed in T and combined in 64
  // bits, so the error does not grow with the length.
  template <Reduction R, typename T, typename Map>
  __device__ __forceinline__ auto Fold(const Elements& x, Map map) const {
    using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    using Reducer = math::Reducer<R, T>;
    Total total = math::Reducer<R, Total>::Identity();
    ForEachPack([&](const Pack<N>& pack, int64_t) {
      T values[kPackWidth];
      x.Load(pack[0], values);
      T part = Reducer::Identity();
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        const T next = Reducer::Combine(part, Reducer::Map(map(values[i])));
        part = i < pack.count ? next : part;
      }
      total = math::Reducer<R, Total>::Combine(total, part);
    });
    return Combine<R>(total);
  }

  template <Reduction R, typename T>
  __device__ __forceinline__ auto Fold(const Elements& x) const {
    return Fold<R, T>(x, [](T value) { return value; });
  }

  // Two passes, because E[x^2] - E[x]^2 cancels. Unless `centered`, the mean is
  // taken to be zero.
  template <typename T>
  __device__ __forceinline__ Moments MomentsOf(const Elements& x,
                                               bool centered) const {
    const double mean =
        centered ? Fold<Reduction::kSum, T>(x) / static_cast<double>(length_)
                 : 0;
    const auto center = static_cast<T>(mean);
    return {mean, Fold<Reduction::kNorm2, T>(
                      x, [center](T value) { return value - center; })};
  }

 private:
  const Packs<N>& packs_;
  int64_t length_;
  int size_;
  int member_;
  bool has_line_;
  math::Offsets<N> start_;
};

// For a kernel started by LaunchThreads with lines.threads().
template <int N, typename Visitor>
__device__ __forceinline__ void ForEachLine(const Lines<N>& lines,
                                            Visitor visit) {
  const int64_t in_whole_blocks =
      DivideUp(lines.threads(), kBlockThreads) * kBlockThreads;
  ForEachIndex(in_whole_blocks,
               [&](int64_t thread) { visit(ThreadGroup<N>(lines, thread)); });
}

}  // namespace memplan::cuda
