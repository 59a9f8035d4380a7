#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdio>

#include "runtime/core/status.h"

namespace memplan::cuda {

// kBackendFailed with "`what`: `why`", which lasts until the thread's next
// failure. Allocates nothing.
inline Status Failure(const char* what, const char* why) noexcept {
  // Cleaning up after a failure often fails too, and must not erase its cause.
  thread_local std::array<std::array<char, 256>, 4> messages;
  thread_local size_t count = 0;
  auto& message = messages[count++ % messages.size()];
  std::snprintf(message.data(), message.size(), "%s: %s", what, why);
  return {Code::kBackendFailed, message.data()};
}

inline Status Check(cudaError_t result, const char* what) noexcept {
  if (result == cudaSuccess) return {};
  return Failure(what, cudaGetErrorString(result));
}

}  // namespace memplan::cuda

// Returns from the function if the call fails. Check has an overload for each
// library's status type.
#define MEMPLAN_CUDA_TRY(function, ...) \
  MEMPLAN_TRY(Check(function(__VA_ARGS__), #function))
