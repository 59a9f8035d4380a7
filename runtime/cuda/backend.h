#pragma once

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/gpu.h"

namespace memplan::cuda {

// Borrows the GPU.
std::unique_ptr<Backend> MakeCudaBackend(const Gpu& gpu,
                                         const BackendOptions& options);

}  // namespace memplan::cuda
