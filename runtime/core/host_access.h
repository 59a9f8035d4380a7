// The host's reads and writes of memory that a backend computes in.
#pragma once

#include <span>

#include "runtime/core/device.h"
#include "runtime/core/executor.h"

namespace memplan {

// Here and below, a null device stands for the host's own memory.
Status CopyBytes(Device* device, std::span<const std::byte> from,
                 std::byte* to);

// Sets the bound state to what the model was saved with.
Status InitializeState(const Executor& executor, Device* device);

}  // namespace memplan
