#include "runtime/cuda/check.h"

#include <array>
#include <cstdio>

namespace memplan::cuda {

Status Failure(const char* what, const char* why) noexcept {
  thread_local std::array<char, 256> message;
  std::snprintf(message.data(), message.size(), "%s: %s", what, why);
  return {Code::kBackendFailed, message.data()};
}

}  // namespace memplan::cuda
