// Which GPU this process uses.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "runtime/comm/launch.h"
#include "runtime/cuda/check.h"

namespace memplan::cuda {

inline constexpr Status kCannotCaptureTransfer = {
    Code::kBadArgument, "a step that communicates cannot be captured"};

// The processes that a launcher started on a host take its GPUs in turn.
inline int OwnGpu(int visible_count) {
  return static_cast<int>(FindLaunch().local_rank %
                          static_cast<uint32_t>(visible_count));
}

// Every new thread starts on GPU 0, and its first call would open a context
// there. So this comes first wherever a thread may enter.
inline Status UseOwnGpu() noexcept {
  thread_local bool chosen = false;
  if (chosen) return {};
  int count = 0;
  MEMPLAN_CUDA_TRY(cudaGetDeviceCount, &count);
  MEMPLAN_CUDA_TRY(cudaSetDevice, OwnGpu(count));
  chosen = true;
  return {};
}

}  // namespace memplan::cuda
