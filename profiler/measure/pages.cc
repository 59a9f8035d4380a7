#include "profiler/measure/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "schema/error.h"

namespace memplan {

llvm::Expected<Pages> Pages::Map(int64_t bytes, int64_t alignment,
                                 const char* purpose, bool sparse) {
  Pages pages;
  if (bytes == 0) return pages;
  auto size = static_cast<size_t>(bytes + alignment);
  void* start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0), -1, 0);
  if (start == MAP_FAILED) {
    return EnvironmentFailure("cannot allocate {0} bytes for the {1}: {2}",
                              bytes, purpose, std::strerror(errno));
  }
  pages.mapping_ = {start, {size}};
  std::align(alignment, bytes, start, size);
  pages.bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(bytes)};
  return pages;
}

void Pages::Release(std::span<std::byte> range) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = range.data();
  size_t size = range.size();
  if (std::align(page, page, start, size) != nullptr) {
    madvise(start, size / page * page, MADV_DONTNEED);
  }
}

void Pages::Unmap::operator()(void* mapping) const { munmap(mapping, size); }

}  // namespace memplan
