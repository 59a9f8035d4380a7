#include "runtime/cuda/check.h"

#include <array>
#include <cstdio>

namespace memplan::cuda {

Status Failure(const char* what, const char* why) noexcept {
  // Cleaning up after a failure often fails too, and must not erase its cause.
  thread_local std::array<std::array<char, 256>, 4> messages;
  thread_local size_t count = 0;
  auto& message = messages[count++ % messages.size()];
  std::snprintf(message.data(), message.size(), "%s: %s", what, why);
  return {Code::kBackendFailed, message.data()};
}

}  // namespace memplan::cuda
