// What nvcc gives device code, for a host compiler. Included ahead of every
// source of the emulated backend.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#pragma GCC diagnostic ignored "-Wunknown-pragmas"

// The toolkit's headers define the other qualifiers suitably. One block runs at
// a time, on one OS thread, so it finds what the last block left in its arrays.
#undef __shared__
#define __shared__ thread_local
#define __launch_bounds__(...)

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

// Enqueues `kernel`, to be called once for each thread of each block.
cudaError_t LaunchOnHost(std::function<void()> kernel, unsigned grid,
                         int threads, cudaStream_t stream);

namespace memplan::emulator {

inline constexpr int kLanes = 32;
using LaneValues = std::array<uint64_t, kLanes>;

// These wait for the whole block or warp, and abort unless all of it arrives
// from the same `line`. The first counts the threads that vote true; the second
// gives every lane's value, until the caller next waits.
unsigned MeetBlock(bool vote, int line);
const LaneValues& MeetWarp(unsigned mask, uint64_t value, int line);

inline int Lane() { return static_cast<int>(threadIdx.x % kLanes); }

// Lanes form groups of `width`. One whose `source` is past its group's end, or
// negative, keeps its value.
template <typename T>
T Shuffle(unsigned mask, T value, int source, int width, int line) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const LaneValues& values = MeetWarp(mask, bits, line);
  if (source >= 0 && source <= (Lane() | (width - 1))) {
    std::memcpy(&value, &values[source], sizeof(T));
  }
  return value;
}

inline int CountVotes(unsigned mask, bool vote, int line) {
  int count = 0;
  for (const uint64_t value : MeetWarp(mask, vote, line)) count += value != 0;
  return count;
}

}  // namespace memplan::emulator

inline void __syncthreads(int line = __builtin_LINE()) {
  memplan::emulator::MeetBlock(false, line);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return memplan::emulator::MeetBlock(vote != 0, line) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return memplan::emulator::MeetBlock(vote == 0, line) == 0;
}
inline void __syncwarp(unsigned mask = ~0U, int line = __builtin_LINE()) {
  memplan::emulator::MeetWarp(mask, 0, line);
}
inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return memplan::emulator::CountVotes(mask, vote != 0, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return memplan::emulator::CountVotes(mask, vote == 0, line) == 0;
}

// `+value` promotes narrow integers, as CUDA's overloads do.
template <typename T>
auto __shfl_sync(unsigned mask, T value, int lane, int width = 32,
                 int line = __builtin_LINE()) {
  const int first = memplan::emulator::Lane() & -width;
  return memplan::emulator::Shuffle(mask, +value, first + (lane & (width - 1)),
                                    width, line);
}
template <typename T>
auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32,
                     int line = __builtin_LINE()) {
  return memplan::emulator::Shuffle(
      mask, +value, memplan::emulator::Lane() ^ flip, width, line);
}
template <typename T>
auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32,
                    int line = __builtin_LINE()) {
  const int lane = memplan::emulator::Lane();
  const int source = lane - static_cast<int>(delta);
  return memplan::emulator::Shuffle(
      mask, +value, source < (lane & -width) ? lane : source, width, line);
}
template <typename T>
auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32,
                      int line = __builtin_LINE()) {
  return memplan::emulator::Shuffle(
      mask, +value, memplan::emulator::Lane() + static_cast<int>(delta), width,
      line);
}

inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned>((uint64_t{a} * b) >> 32);
}
