#include "tests/runtime/conformance/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "runtime/cpu/cpu_backend.h"
#include "schema/limits.h"

namespace memplan::conformance {
namespace {

class Cpu final : public Device {
 public:
  std::string name() const override { return "cpu"; }

  std::unique_ptr<Backend> MakeBackend() const override {
    return MakeCpuBackend();
  }

  // Between two inaccessible pages, which catch what sanitizers cannot: the
  // accesses of oneDNN's generated code.
  std::shared_ptr<std::byte> Upload(std::span<const uint8_t> bytes,
                                    Fence fence) const override {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = RoundUp(std::ssize(bytes), page);
    const int64_t total = usable + 2 * page;
    void* mapping =
        mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    std::byte* start = static_cast<std::byte*>(mapping) + page;
    if (mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    if (fence == Fence::kEnd) start += usable - std::ssize(bytes);
    std::ranges::copy(std::as_bytes(bytes), start);
    return {start, [=](std::byte*) { munmap(mapping, total); }};
  }

  void Download(const std::byte* memory,
                std::span<uint8_t> bytes) const override {
    std::copy_n(memory, bytes.size(), std::as_writable_bytes(bytes).data());
  }
};

}  // namespace

std::vector<const Device*> Devices() {
  static const Cpu cpu;
  return {&cpu};
}

}  // namespace memplan::conformance
