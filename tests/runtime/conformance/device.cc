#include "tests/runtime/conformance/device.h"

#include <hwy/base.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <optional>
#include <stdexcept>

#include "runtime/cpu/cpu_backend.h"
#include "runtime/cpu/simd/dispatch.h"
#include "runtime/loader/loader.h"
#include "runtime/reference/reference_backend.h"
#include "schema/limits.h"

namespace memplan::conformance {
namespace {

class Host : public Device {
 public:
  // Between two inaccessible pages, which catch stray accesses in any build.
  std::shared_ptr<std::byte> Upload(std::span<const uint8_t> bytes,
                                    Fence fence) const override {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = RoundUp(std::ssize(bytes), page);
    const int64_t total = usable + 2 * page;
    void* mapping =
        mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    std::byte* start = static_cast<std::byte*>(mapping) + page;
    if (usable > 0 && mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) {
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

// The CPU backend, held to one instruction set.
class Cpu final : public Host {
 public:
  explicit Cpu(cpu::InstructionSet set, bool extended = true)
      : set_(set), extended_(extended) {}

  std::string name() const override {
    constexpr const char* kNames[] = {"cpu_baseline", "cpu_sse4", "cpu_avx2"};
    const bool best = set_ == cpu::BestInstructionSet();
    return std::string(best ? "cpu" : kNames[static_cast<int>(set_)]) +
           (extended_ ? "" : "_no_dots");
  }

  std::unique_ptr<Backend> MakeBackend() const override {
    cpu::InstructionSetInUse() = set_;
    cpu::ExtensionsInUse() = extended_;
    return MakeCpuBackend();
  }

 private:
  cpu::InstructionSet set_;
  bool extended_;
};

class Reference final : public Host {
 public:
  std::string name() const override { return "reference"; }
  bool trains() const override { return false; }

  // Deleting the shared one would end it.
  std::unique_ptr<Backend> MakeBackend() const override {
    return std::make_unique<Borrowed>();
  }

 private:
  class Borrowed final : public Backend {
    Status Reserve(const ProgramCounts& counts) override {
      return ReferenceBackend().Reserve(counts);
    }
    Status Prepare(const Call& call) override {
      return ReferenceBackend().Prepare(call);
    }
    int64_t workspace_bytes() const override {
      return ReferenceBackend().workspace_bytes();
    }
    Status BindWorkspace(std::span<std::byte> workspace) override {
      return ReferenceBackend().BindWorkspace(workspace);
    }
    Status Launch(const Call& call) noexcept override {
      return ReferenceBackend().Launch(call);
    }
  };
};

void Require(Status status) {
  if (!status.ok()) throw std::runtime_error(status.message);
}

// The CUDA backend's module, opened by the first test that needs it.
class Cuda : public Device {
 public:
  std::string name() const override { return "cuda"; }
  bool convolves_integers() const override { return false; }

  std::string Absence() const override {
    if (!absence_) {
      const Status status = Open(device_);
      absence_ = status.ok() ? "" : status.message;
    }
    return *absence_;
  }

  std::unique_ptr<Backend> MakeBackend() const override {
    std::unique_ptr<Backend> backend;
    Require(device_->MakeBackend({}, backend));
    return backend;
  }

  std::shared_ptr<std::byte> Upload(std::span<const uint8_t> bytes,
                                    Fence fence) const override {
    // With less, our kernels would stand in for the libraries in one of a
    // test's two runs, and round differently.
    constexpr int64_t kLibraryAlignment = 16;
    const int64_t size = std::max<int64_t>(std::ssize(bytes), 1);
    std::span<std::byte> memory;
    Require(device_->Allocate(FencedBytes(size), false, memory));
    const int64_t slack = fence == Fence::kEnd ? FencedBytes(size) - size : 0;
    std::shared_ptr<std::byte> start(
        memory.data() + slack - slack % kLibraryAlignment,
        [this, memory](std::byte*) { device_->Free(memory); });
    Require(device_->Copy(std::as_bytes(bytes), start.get()));
    return start;
  }

  void Download(const std::byte* memory,
                std::span<uint8_t> bytes) const override {
    Require(device_->Copy({memory, bytes.size()},
                          std::as_writable_bytes(bytes).data()));
  }

 private:
  virtual Status Open(memplan::Device*& device) const {
    return OpenCudaDevice(nullptr, device);
  }
  // compute-sanitizer fences both ends of an allocation of any size.
  virtual int64_t FencedBytes(int64_t bytes) const { return bytes; }

  mutable memplan::Device* device_ = nullptr;
  mutable std::optional<std::string> absence_;
};

class EmulatedCuda final : public Cuda {
 public:
  std::string name() const override { return "emulated_cuda"; }

 private:
  Status Open([[maybe_unused]] memplan::Device*& device) const override {
#ifdef MEMPLAN_EMULATED_DIR
    // It needs no GPU, so a failure here is no reason to skip.
    Require(OpenCudaDevice(MEMPLAN_EMULATED_DIR, device));
    return {};
#else
    return {Code::kBackendFailed, "this build found no CUDA toolkit"};
#endif
  }
  int64_t FencedBytes(int64_t bytes) const override {
    return RoundUp(bytes, sysconf(_SC_PAGESIZE));
  }
};

}  // namespace

std::vector<const Device*> Devices() {
  static const std::vector<Cpu> cpus = [] {
    std::vector<Cpu> all;
    for (int set = static_cast<int>(cpu::BestInstructionSet()); set >= 0;
         --set) {
      all.emplace_back(static_cast<cpu::InstructionSet>(set));
      // Sanitizers are slow, so they check only the best.
      if (HWY_IS_ASAN || HWY_IS_TSAN) break;
    }
    return all;
  }();
  static const Reference reference;
  static const Cuda cuda;
  static const EmulatedCuda emulated_cuda;
  std::vector<const Device*> devices = {&reference, &cuda, &emulated_cuda};
  for (const Cpu& cpu : cpus) devices.push_back(&cpu);
  return devices;
}

std::vector<const Device*> IntegerDevices() {
  constexpr cpu::InstructionSet kAvx2 = cpu::InstructionSet::kAvx2;
  static const Cpu best(cpu::BestInstructionSet(), false);
  static const Cpu avx2(kAvx2, false);
  std::vector<const Device*> devices = Devices();
  devices.push_back(&best);
  if (cpu::BestInstructionSet() > kAvx2) devices.push_back(&avx2);
  return devices;
}

}  // namespace memplan::conformance
