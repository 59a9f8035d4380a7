// A GPU as a Device, and the module's entry points.

#include "runtime/core/device.h"

#include <array>
#include <cstring>
#include <mutex>
#include <type_traits>

#include "runtime/api/handles.h"
#include "runtime/comm/launch.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/handles.h"

namespace memplan::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  Status Open(int ordinal) {
    MEMPLAN_CUDA_TRY(cudaGetDeviceProperties, &properties_, ordinal);
    if (properties_.major < 8) {
      return Failure(properties_.name,
                     "memplan needs compute capability 8.0 or later");
    }
    MEMPLAN_TRY(gpu_.Open(ordinal));
    const Gpu::Scope scope(gpu_);
    return Create(stream_);
  }

  const char* name() const override { return properties_.name; }
  bool is_host() const override { return false; }
  int ordinal() const override { return gpu_.ordinal(); }

  Status QueryMemory(std::optional<MemoryUse>& use) override {
    const Gpu::Scope scope(gpu_);
    size_t free = 0;
    size_t total = 0;
    MEMPLAN_CUDA_TRY(cudaMemGetInfo, &free, &total);
    use = {static_cast<int64_t>(total - free), static_cast<int64_t>(free)};
    return {};
  }

  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    backend = MakeCudaBackend(gpu_, options);
    return {};
  }

  Status Allocate(int64_t bytes, bool /*sparse*/,
                  std::span<std::byte>& memory) override {
    const Gpu::Scope scope(gpu_);
    void* start = nullptr;
    const auto size = static_cast<size_t>(bytes);
    MEMPLAN_CUDA_TRY(cudaMalloc, &start, size);
    memory = {static_cast<std::byte*>(start), size};
    return {};
  }

  void Free(std::span<std::byte> memory) override {
    const Gpu::Scope scope(gpu_);
    Releaser<cudaFree>()(memory.data());
  }

  // cudaMemcpy and cudaMemset can return before they are done, and a backend's
  // streams would not wait for them.
  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    if (from.empty()) return {};
    const Gpu::Scope scope(gpu_);
    MEMPLAN_CUDA_TRY(cudaMemcpyAsync, to, from.data(), from.size(),
                     cudaMemcpyDefault, stream_.get());
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, stream_.get());
    return {};
  }

  Status Fill(std::span<std::byte> range, std::byte value) override {
    if (range.empty()) return {};
    const Gpu::Scope scope(gpu_);
    MEMPLAN_CUDA_TRY(cudaMemsetAsync, range.data(), static_cast<int>(value),
                     range.size(), stream_.get());
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, stream_.get());
    return {};
  }

 private:
  cudaDeviceProp properties_ = {};
  Gpu gpu_;
  Stream stream_;
};

constexpr int kMaxGpus = 64;

// The calling thread's GPU. A thread without one gets one, so that what it
// allocates lies there; the processes that a launcher started on a host take
// its GPUs in turn.
Status ChooseGpu(int count, int& ordinal) {
  Gpu any;
  MEMPLAN_TRY(any.FindDriver());
  if (any.CurrentContext() == nullptr) {
    MEMPLAN_CUDA_TRY(cudaSetDevice,
                     static_cast<int>(FindLaunch().local_rank %
                                      static_cast<uint32_t>(count)));
  }
  MEMPLAN_CUDA_TRY(cudaGetDevice, &ordinal);
  return {};
}

Status OpenGpu(std::optional<int> wanted, Device*& device) {
  int count = 0;
  const cudaError_t counted = cudaGetDeviceCount(&count);
  if (counted != cudaSuccess || count == 0) {
    return Failure(
        "there is no CUDA device",
        counted == cudaErrorInsufficientDriver
            ? "NVIDIA's driver is missing or too old"
            : cudaGetErrorString(counted == cudaSuccess ? cudaErrorNoDevice
                                                        : counted));
  }
  int ordinal = wanted.value_or(0);
  if (!wanted) MEMPLAN_TRY(ChooseGpu(count, ordinal));
  if (ordinal >= std::min(count, kMaxGpus)) {
    return {Code::kBadArgument, "no visible GPU has that number"};
  }
  // Instances may be created on several threads at once.
  static std::mutex opening;
  const std::scoped_lock lock(opening);
  // Never destroyed: at exit, the CUDA runtime may have gone first.
  static std::array<CudaDevice*, kMaxGpus> opened = {};
  if (opened[ordinal] == nullptr) {
    auto fresh = std::make_unique<CudaDevice>();
    MEMPLAN_TRY(fresh->Open(ordinal));
    opened[ordinal] = fresh.release();
  }
  device = opened[ordinal];
  return {};
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void MemplanOpenDevice(
    const char* version, Device** device, Status* status) {
  if (std::strcmp(version, MEMPLAN_VERSION) != 0) {
    *status = Failure("the CUDA module is of another memplan", MEMPLAN_VERSION);
    return;
  }
  *status = OpenGpu(std::nullopt, *device);
}

static_assert(std::is_same_v<decltype(&MemplanOpenDevice), OpenDeviceFunction>);

}  // namespace memplan::cuda

const memplan_backend* memplan_cuda_backend() {
  static constexpr memplan_backend kHandle =
      memplan::api::DeviceBackend(memplan::cuda::OpenGpu);
  return &kHandle;
}

const memplan_backend* memplan_cuda_backend_on(int32_t device) {
  static constexpr auto kHandles = [] {
    std::array<memplan_backend, memplan::cuda::kMaxGpus> handles = {};
    for (int i = 0; i < memplan::cuda::kMaxGpus; ++i) {
      handles[i] = memplan::api::DeviceBackend(memplan::cuda::OpenGpu, i);
    }
    return handles;
  }();
  return device >= 0 && device < std::ssize(kHandles) ? &kHandles[device]
                                                      : nullptr;
}
