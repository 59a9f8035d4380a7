#pragma once

#include <cuda_runtime_api.h>

#include "runtime/core/status.h"

namespace memplan::cuda {

// kBackendFailed with "`what`: `why`", which lasts until the thread's next
// failure. Allocates nothing.
Status Failure(const char* what, const char* why) noexcept;

inline Status Check(cudaError_t result, const char* what) noexcept {
  if (result == cudaSuccess) return {};
  return Failure(what, cudaGetErrorString(result));
}

}  // namespace memplan::cuda

// Returns from the function if the call fails. Check has an overload for each
// library's status type.
#define MEMPLAN_CUDA_TRY(function, ...) \
  MEMPLAN_TRY(Check(function(__VA_ARGS__), #function))
