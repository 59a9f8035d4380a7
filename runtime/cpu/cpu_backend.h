#pragma once

#include <memory>

#include "runtime/core/backend.h"

namespace memplan {

// Runs every primitive on the host. 0 threads are the rank's share of the
// cores.
std::unique_ptr<Backend> MakeCpuBackend(uint32_t threads = 0);

}  // namespace memplan
