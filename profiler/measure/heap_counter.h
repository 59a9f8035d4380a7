#pragma once

#include <cstdint>
#include <optional>

#include "llvm/ADT/STLFunctionalExtras.h"

namespace memplan {

struct HeapCounts {
  int64_t own_allocations = 0;
  // Made while inside a third-party library.
  int64_t library_allocations = 0;
  int64_t library_bytes = 0;
};

// One count at a time may be of all threads.
enum class CountedThreads : uint8_t { kAll, kCalling };

// Runs `work` and counts the heap allocations meanwhile. `in_library` is asked
// from inside malloc. Nothing is counted unless malloc is watched.
std::optional<HeapCounts> CountAllocations(
    CountedThreads threads, llvm::function_ref<bool()> in_library,
    llvm::function_ref<void()> work);

// For interpose/malloc.cc.
inline bool malloc_is_watched = false;
void NoteAllocation(size_t bytes);

}  // namespace memplan
