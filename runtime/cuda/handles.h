// Owners of the CUDA runtime's objects.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "runtime/cuda/check.h"

namespace memplan::cuda {

// Nobody is left to tell when releasing fails.
template <auto Release>
struct Releaser {
  template <typename T>
  void operator()(T* handle) const {
    static_cast<void>(Release(handle));
  }
};

template <typename Handle, auto Release>
using Unique =
    std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<Release>>;

using Stream = Unique<cudaStream_t, cudaStreamDestroy>;
using Event = Unique<cudaEvent_t, cudaEventDestroy>;
using Graph = Unique<cudaGraph_t, cudaGraphDestroy>;
using GraphInstance = Unique<cudaGraphExec_t, cudaGraphExecDestroy>;

// It does not wait for the default stream.
inline Status Create(Stream& stream) {
  cudaStream_t handle = nullptr;
  MEMPLAN_CUDA_TRY(cudaStreamCreateWithFlags, &handle, cudaStreamNonBlocking);
  stream.reset(handle);
  return {};
}

inline Status Create(Event& event, unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t handle = nullptr;
  MEMPLAN_CUDA_TRY(cudaEventCreateWithFlags, &handle, flags);
  event.reset(handle);
  return {};
}

}  // namespace memplan::cuda
