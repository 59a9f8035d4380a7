// Shows glibc's allocations to CountAllocations. Only a program may link this:
// in a library it would pair glibc's malloc with whatever free the host has.

#include <malloc.h>

#include <bit>
#include <cerrno>

#include "llvm/Support/Compiler.h"
#include "profiler/measure/heap_counter.h"

// A sanitizer has its own.
#if defined(__GLIBC__) && !LLVM_ADDRESS_SANITIZER_BUILD && \
    !LLVM_THREAD_SANITIZER_BUILD

[[maybe_unused]] static const bool kAnnounced = memplan::malloc_is_watched =
    true;

extern "C" {

void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* old, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept {
  memplan::NoteAllocation(size);
  return __libc_malloc(size);
}

void* calloc(size_t count, size_t size) noexcept {
  memplan::NoteAllocation(count * size);
  return __libc_calloc(count, size);
}

void* realloc(void* old, size_t size) noexcept {
  memplan::NoteAllocation(size);
  return __libc_realloc(old, size);
}

void* memalign(size_t alignment, size_t size) noexcept {
  memplan::NoteAllocation(size);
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

#endif
