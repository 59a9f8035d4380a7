#pragma once

#include <memory>

#include "runtime/core/backend.h"

namespace memplan {

// Runs every primitive on the host, with as many threads as OpenMP allows.
std::unique_ptr<Backend> MakeCpuBackend();

}  // namespace memplan
