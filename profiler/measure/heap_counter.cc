#include "profiler/measure/heap_counter.h"

#include <malloc.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdlib>

#include "llvm/Support/Compiler.h"

#if defined(__GLIBC__) && !LLVM_ADDRESS_SANITIZER_BUILD && \
    !LLVM_THREAD_SANITIZER_BUILD

namespace memplan {
namespace {

struct HeapTally {
  llvm::function_ref<bool()> in_library;
  std::atomic<int64_t> own_allocations;
  std::atomic<int64_t> library_allocations;
  std::atomic<int64_t> library_bytes;
};

// Static, since another thread may be in malloc as the count ends.
HeapTally process_tally;
// Null while nothing is counted.
std::atomic<HeapTally*> of_all_threads;
thread_local std::atomic<HeapTally*> of_this_thread;

void Count(size_t bytes) {
  HeapTally* tally = of_this_thread.load(std::memory_order_relaxed);
  if (tally == nullptr) tally = of_all_threads.load(std::memory_order_acquire);
  if (tally == nullptr) return;
  if (tally->in_library()) {
    ++tally->library_allocations;
    tally->library_bytes += static_cast<int64_t>(bytes);
  } else {
    ++tally->own_allocations;
  }
}

}  // namespace

std::optional<HeapCounts> CountAllocations(
    CountedThreads threads, llvm::function_ref<bool()> in_library,
    llvm::function_ref<void()> work) {
  HeapTally thread_tally{};
  const bool all = threads == CountedThreads::kAll;
  HeapTally& tally = all ? process_tally : thread_tally;
  std::atomic<HeapTally*>& watched = all ? of_all_threads : of_this_thread;
  tally.in_library = in_library;
  tally.own_allocations = tally.library_allocations = tally.library_bytes = 0;
  watched = &tally;
  work();
  watched = nullptr;
  return HeapCounts{tally.own_allocations, tally.library_allocations,
                    tally.library_bytes};
}

}  // namespace memplan

extern "C" {

void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* old, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept {
  memplan::Count(size);
  return __libc_malloc(size);
}

void* calloc(size_t count, size_t size) noexcept {
  memplan::Count(count * size);
  return __libc_calloc(count, size);
}

void* realloc(void* old, size_t size) noexcept {
  memplan::Count(size);
  return __libc_realloc(old, size);
}

void* memalign(size_t alignment, size_t size) noexcept {
  memplan::Count(size);
  return __libc_memalign(alignment, size);
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return memalign(alignment, size);
}

int posix_memalign(void** result, size_t alignment, size_t size) noexcept {
  if (alignment < sizeof(void*) || !std::has_single_bit(alignment)) {
    return EINVAL;
  }
  void* memory = memalign(alignment, size);
  if (memory == nullptr) return ENOMEM;
  *result = memory;
  return 0;
}

}  // extern "C"

#else

std::optional<memplan::HeapCounts> memplan::CountAllocations(
    CountedThreads /*threads*/, llvm::function_ref<bool()> /*in_library*/,
    llvm::function_ref<void()> work) {
  work();
  return std::nullopt;
}

#endif
