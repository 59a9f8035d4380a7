// This process's GPU as a Device, and the module's entry point.

#include "runtime/core/device.h"

#include <cstring>
#include <mutex>
#include <type_traits>

#include "runtime/api/handles.h"
#include "runtime/cuda/backend.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/handles.h"

namespace memplan::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  Status Open() {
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
    MEMPLAN_CUDA_TRY(cudaGetDeviceProperties, &properties_, OwnGpu(count));
    if (properties_.major < 8) {
      return Failure(properties_.name,
                     "memplan needs compute capability 8.0 or later");
    }
    MEMPLAN_TRY(UseOwnGpu());
    return Create(stream_);
  }

  const char* name() const override { return properties_.name; }
  bool is_host() const override { return false; }

  Status QueryMemory(std::optional<MemoryUse>& use) override {
    MEMPLAN_TRY(UseOwnGpu());
    size_t free = 0;
    size_t total = 0;
    MEMPLAN_CUDA_TRY(cudaMemGetInfo, &free, &total);
    use = {static_cast<int64_t>(total - free), static_cast<int64_t>(free)};
    return {};
  }

  Status MakeBackend(const BackendOptions& options,
                     std::unique_ptr<Backend>& backend) override {
    MEMPLAN_TRY(UseOwnGpu());
    backend = MakeCudaBackend(options);
    return {};
  }

  Status Allocate(int64_t bytes, bool /*sparse*/,
                  std::span<std::byte>& memory) override {
    MEMPLAN_TRY(UseOwnGpu());
    void* start = nullptr;
    const auto size = static_cast<size_t>(bytes);
    MEMPLAN_CUDA_TRY(cudaMalloc, &start, size);
    memory = {static_cast<std::byte*>(start), size};
    return {};
  }

  void Free(std::span<std::byte> memory) override {
    if (UseOwnGpu().ok()) Releaser<cudaFree>()(memory.data());
  }

  // cudaMemcpy and cudaMemset can return before they are done, and a backend's
  // streams would not wait for them.
  Status Copy(std::span<const std::byte> from, std::byte* to) override {
    if (from.empty()) return {};
    MEMPLAN_TRY(UseOwnGpu());
    MEMPLAN_CUDA_TRY(cudaMemcpyAsync, to, from.data(), from.size(),
                     cudaMemcpyDefault, stream_.get());
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, stream_.get());
    return {};
  }

  Status Fill(std::span<std::byte> range, std::byte value) override {
    if (range.empty()) return {};
    MEMPLAN_TRY(UseOwnGpu());
    MEMPLAN_CUDA_TRY(cudaMemsetAsync, range.data(), static_cast<int>(value),
                     range.size(), stream_.get());
    MEMPLAN_CUDA_TRY(cudaStreamSynchronize, stream_.get());
    return {};
  }

 private:
  cudaDeviceProp properties_ = {};
  Stream stream_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void MemplanOpenDevice(
    const char* version, Device** device, Status* status) {
  if (std::strcmp(version, MEMPLAN_VERSION) != 0) {
    *status = Failure("the CUDA module is of another memplan", MEMPLAN_VERSION);
    return;
  }
  // Never destroyed: at exit, the CUDA runtime may have gone first.
  static CudaDevice* opened = nullptr;
  if (opened == nullptr) {
    auto fresh = std::make_unique<CudaDevice>();
    *status = fresh->Open();
    if (!status->ok()) return;
    opened = fresh.release();
  }
  *device = opened;
  *status = {};
}

static_assert(std::is_same_v<decltype(&MemplanOpenDevice), OpenDeviceFunction>);

}  // namespace memplan::cuda

const memplan_backend* memplan_cuda_backend() {
  static constexpr memplan_backend kHandle =
      memplan::api::DeviceBackend([](memplan::Device*& device) {
        // Instances may be created on several threads at once.
        static std::mutex opening;
        const std::lock_guard lock(opening);
        memplan::Status status;
        memplan::cuda::MemplanOpenDevice(MEMPLAN_VERSION, &device, &status);
        return status;
      });
  return &kHandle;
}
