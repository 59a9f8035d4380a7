#include "runtime/cpu/cpu_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "runtime/cpu/cpu_backend.h"

namespace memplan {
namespace {

class Host final : public Device {
 public:
  const char* name() const override { return "cpu"; }
  bool is_host() const override { return true; }
  Status QueryMemory(std::optional<MemoryUse>& /*use*/) override { return {}; }

  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    backend = MakeCpuBackend(options.threads);
    return {};
  }

  Status Allocate(int64_t bytes, bool sparse,
                  std::span<std::byte>& memory) override {
    const auto size = static_cast<size_t>(bytes);
    void* start =
        mmap(nullptr, size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0), -1, 0);
    if (start == MAP_FAILED)
      return {Code::kBackendFailed, std::strerror(errno)};
    memory = {static_cast<std::byte*>(start), size};
    return {};
  }

  void Free(std::span<std::byte> memory) override {
    munmap(memory.data(), memory.size());
  }

  void Discard(std::span<std::byte> range) override {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void* start = range.data();
    size_t size = range.size();
    if (std::align(page, page, start, size) != nullptr) {
      madvise(start, size / page * page, MADV_DONTNEED);
    }
  }

  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    std::ranges::copy(from, to);
    return {};
  }

  Status Fill(std::span<std::byte> range, std::byte value) override {
    std::fill(range.begin(), range.end(), value);
    return {};
  }
};

}  // namespace

Device& CpuDevice() {
  static Host host;
  return host;
}

}  // namespace memplan
