// The PTX instructions that attention and routed products use. Each has a
// stand-in for the host, written from the layouts in the PTX ISA. There, a
// lane's `group` is lane / 4 and its `member` is lane % 4, and a register holds
// two 16-bit elements, the first in its low half.
#pragma once

#include <cassert>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/cuda/kernels/async_copy.cuh"
#include "runtime/math/element.h"

namespace memplan::cuda::attention {

// Exact at 0 and -inf. The error grows with -x, as the weight stops mattering.
__device__ __forceinline__ float FastExp(float x) {
  const float power = x * 1.44269504F;
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
#else
  return std::exp2(power);
#endif
}

__device__ __forceinline__ double FastExp(double x) { return std::exp(x); }

// Rounds to nearest even. Element is math::Half or math::BFloat16.
template <typename Element>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  if constexpr (std::is_same_v<Element, math::Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return math::Cast<Element>(low).bits |
         uint32_t{math::Cast<Element>(high).bits} << 16;
#endif
}

// ldmatrix: four 8x8 matrices from shared memory, one to a register. Lane
// 8m + r gives the `offset` of row r of matrix m, aligned to 16 bytes. A lane
// receives [group][2 member] and the next in that row, of the matrix or of its
// transpose.
template <bool kTransposed>
__device__ __forceinline__ void LoadMatrices(const uint16_t* shared, int offset,
                                             uint32_t (&to)[4]) {
#ifdef __CUDA_ARCH__
  const auto address =
      static_cast<uint32_t>(__cvta_generic_to_shared(shared + offset));
  if constexpr (kTransposed) {
    asm volatile(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
        : "r"(address)
        : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
#else
  assert(reinterpret_cast<uintptr_t>(shared + offset) % 16 == 0);
  const int group = static_cast<int>(threadIdx.x) % kWarp / 4;
  const int member = static_cast<int>(threadIdx.x) % 4;
  for (int m = 0; m < 4; ++m) {
    const auto row = [&](int r) {
      return shared + __shfl_sync(kAllLanes, offset, 8 * m + r);
    };
    if constexpr (kTransposed) {
      const uint32_t low = row(2 * member)[group];
      to[m] = low | uint32_t{row(2 * member + 1)[group]} << 16;
    } else {
      const uint16_t* pair = row(group) + 2 * member;
      to[m] = pair[0] | uint32_t{pair[1]} << 16;
    }
  }
#endif
}

// mma.m16n8k16: C[16][8] += A[16][16] B[16][8]. With g for the group and m for
// twice the member, a lane holds
//
//   a[0]  A[g][m, m+1]      a[2]  A[g][m+8, m+9]      upper  C[g][m, m+1]
//   a[1]  A[g+8][m, m+1]    a[3]  A[g+8][m+8, m+9]    lower  C[g+8][m, m+1]
//   b0    B[m, m+1][g]      b1    B[m+8, m+9][g]
template <typename Element>
__device__ __forceinline__ void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1, float* upper,
                                            float* lower) {
#ifdef __CUDA_ARCH__
#define MEMPLAN_MMA(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]),            \
                 "+f"(lower[1])                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, math::Half>) {
    MEMPLAN_MMA("f16");
  } else {
    MEMPLAN_MMA("bf16");
  }
#undef MEMPLAN_MMA
#else
  // Four elements of a row of A, or the matching four of a column of B.
  const auto fetch = [](uint32_t low, uint32_t high, int group, int member) {
    return __shfl_sync(kAllLanes, low | uint64_t{high} << 32,
                       4 * group + member);
  };
  const auto dot = [](uint64_t row, uint64_t column) {
    float sum = 0;
    for (int shift = 0; shift < 64; shift += 16) {
      sum += math::ToFloat(Element{static_cast<uint16_t>(row >> shift)}) *
             math::ToFloat(Element{static_cast<uint16_t>(column >> shift)});
    }
    return sum;
  };
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  for (int member = 0; member < 4; ++member) {
    const uint64_t upper_row = fetch(a[0], a[2], lane / 4, member);
    const uint64_t lower_row = fetch(a[1], a[3], lane / 4, member);
    for (int i = 0; i < 2; ++i) {
      const uint64_t column = fetch(b0, b1, lane % 4 * 2 + i, member);
      upper[i] += dot(upper_row, column);
      lower[i] += dot(lower_row, column);
    }
  }
#endif
}

}  // namespace memplan::cuda::attention
