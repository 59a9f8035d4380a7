#pragma once

#include <cstdint>
#include <optional>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "runtime/core/backend.h"

namespace memplan {

struct HeapCounts {
  int64_t own_allocations = 0;
  // Made while the backend was inside a third-party library.
  int64_t library_allocations = 0;
  int64_t library_bytes = 0;
};

// Runs `work` and counts the heap allocations of all threads meanwhile. Linking
// this interposes glibc's malloc; under a sanitizer, which does so itself,
// nothing is counted. One call at a time.
std::optional<HeapCounts> CountAllocations(const Backend& backend,
                                           llvm::function_ref<void()> work);

}  // namespace memplan
