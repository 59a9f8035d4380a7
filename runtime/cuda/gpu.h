// One GPU, and the calling thread's visits to it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/check.h"

namespace memplan::cuda {

// A thread's current context is its owner's business. The runtime's own
// cudaSetDevice cannot put one back: it would open a context on GPU 0 for a
// thread that had none. Hence the driver's two functions.
class Gpu {
 public:
  // Makes the GPU current for as long as it lives. It comes first wherever a
  // thread may enter.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) noexcept
        : gpu_(gpu), outer_(gpu.CurrentContext()) {
      if (outer_ != gpu_.context_) gpu_.set_context_(gpu_.context_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (outer_ != gpu_.context_) gpu_.set_context_(outer_);
    }

   private:
    const Gpu& gpu_;
    CUcontext outer_;
  };

  // Needs a driver and a GPU. Opens no context.
  Status FindDriver() {
    MEMPLAN_TRY(Find("cuCtxGetCurrent", get_context_));
    return Find("cuCtxSetCurrent", set_context_);
  }

  Status Open(int ordinal) {
    MEMPLAN_TRY(FindDriver());
    CUcontext outer = CurrentContext();
    MEMPLAN_CUDA_TRY(cudaSetDevice, ordinal);
    ordinal_ = ordinal;
    context_ = CurrentContext();
    set_context_(outer);
    return {};
  }

  int ordinal() const { return ordinal_; }

  // Null if the thread has not chosen a GPU.
  CUcontext CurrentContext() const noexcept {
    CUcontext current = nullptr;
    get_context_(&current);
    return current;
  }

 private:
  template <typename Function>
  static Status Find(const char* name, Function& function) {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    MEMPLAN_CUDA_TRY(cudaGetDriverEntryPointByVersion, name, &address, 12000,
                     cudaEnableDefault, nullptr);
#else
    MEMPLAN_CUDA_TRY(cudaGetDriverEntryPoint, name, &address,
                     cudaEnableDefault);
#endif
    function = reinterpret_cast<Function>(address);
    return function != nullptr ? Status{}
                               : Failure(name, "the driver lacks it");
  }

  decltype(&cuCtxGetCurrent) get_context_ = nullptr;
  decltype(&cuCtxSetCurrent) set_context_ = nullptr;
  int ordinal_ = 0;
  CUcontext context_ = nullptr;
};

// Borrows the GPU.
std::unique_ptr<Backend> MakeCudaBackend(const Gpu& gpu,
                                         const BackendOptions& options);

}  // namespace memplan::cuda
