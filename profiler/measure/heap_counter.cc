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

// Null while nothing is counted.
std::atomic<const Backend*> watched;
std::atomic<int64_t> own_allocations;
std::atomic<int64_t> library_allocations;
std::atomic<int64_t> library_bytes;

void Count(size_t bytes) {
  const Backend* backend = watched.load(std::memory_order_acquire);
  if (backend == nullptr) return;
  if (backend->in_library()) {
    ++library_allocations;
    library_bytes += static_cast<int64_t>(bytes);
  } else {
    ++own_allocations;
  }
}

}  // namespace

std::optional<HeapCounts> CountAllocations(const Backend& backend,
                                           llvm::function_ref<void()> work) {
  own_allocations = library_allocations = library_bytes = 0;
  watched = &backend;
  work();
  watched = nullptr;
  return HeapCounts{own_allocations, library_allocations, library_bytes};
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
    const Backend& /*backend*/, llvm::function_ref<void()> work) {
  work();
  return std::nullopt;
}

#endif
