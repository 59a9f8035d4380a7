#pragma once

#include <cstddef>

#include "schema/support/error.h"

namespace memplan {

// For text that is parsed whole, at many times its size in memory.
inline llvm::Error RefuseOverMib(size_t bytes, size_t most_mib,
                                 const char* what) {
  if (bytes <= most_mib << 20) return llvm::Error::success();
  return BadInput("it passes {0} MiB, the limit for {1}", most_mib, what);
}

}  // namespace memplan
