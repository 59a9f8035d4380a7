#pragma once

#include <memory>

#include "runtime/core/device.h"

namespace memplan::cuda {

// On the calling thread's current device.
std::unique_ptr<Backend> MakeCudaBackend(const BackendOptions& options);

}  // namespace memplan::cuda
