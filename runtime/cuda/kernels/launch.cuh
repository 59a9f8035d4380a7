// Launching a kernel. Sources that avoid <<< >>> are also plain C++, which lets
// the tests run them on a host without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "runtime/cuda/check.h"
#include "runtime/cuda/step.h"
#include "runtime/math/index.h"

namespace memplan::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

// Grids and blocks have one dimension, and shared memory is static. The grid
// is capped, so a kernel loops: for (b = blockIdx.x; b < blocks; b +=
// gridDim.x).
template <typename Arguments>
Status Launch(void (*kernel)(Arguments), int64_t blocks, int threads,
              const Context& context, const Arguments& arguments) noexcept {
  static_assert(sizeof(Arguments) <= 4096);
  constexpr int64_t kMaxBlocks = int64_t{1} << 20;
  const auto grid =
      static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, kMaxBlocks));
#ifdef __CUDACC__
  if (context.only_loads) {
    cudaFuncAttributes attributes;
    return Check(cudaFuncGetAttributes(&attributes,
                                       reinterpret_cast<const void*>(kernel)),
                 "cudaFuncGetAttributes");
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  return Check(
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(grid),
                       dim3(threads), pointers, 0, context.stream),
      "cudaLaunchKernel");
#else
  if (context.only_loads) return {};
  return Check(LaunchOnHost([kernel, arguments] { kernel(arguments); }, grid,
                            threads, context.stream),
               "cudaLaunchKernel");
#endif
}

}  // namespace memplan::cuda
