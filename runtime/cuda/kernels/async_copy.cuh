// Copies from global to shared memory that pass through no register, so that a
// thread can have many in flight. On the host they happen at once.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>

#include "runtime/cuda/kernels/launch.cuh"

namespace memplan::cuda {

// Of 16 bytes, with both ends aligned to 16.
__device__ __forceinline__ void StartCopy(void* to, const void* from) {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                 "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  assert(reinterpret_cast<uintptr_t>(to) % 16 == 0);
  assert(reinterpret_cast<uintptr_t>(from) % 16 == 0);
  memcpy(to, from, 16);
#endif
}

__device__ __forceinline__ void AwaitOwnCopies() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

// A barrier after which every thread's copies have arrived.
__device__ __forceinline__ void AwaitCopies() {
  AwaitOwnCopies();
  __syncthreads();
}

}  // namespace memplan::cuda
