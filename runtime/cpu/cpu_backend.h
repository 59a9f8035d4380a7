#pragma once

#include <memory>

#include "runtime/core/backend.h"

namespace memplan {

// Runs every primitive on the host. 0 threads are the rank's share of the
// cores.
std::unique_ptr<Backend> MakeCpuBackend(uint32_t threads = 0);

// The workspace with which a step can keep up to `threads` busy. It is the same
// on every machine. The operands need no `data`.
int64_t CpuWorkspaceBytes(const Call& call, uint32_t threads);

// Whether that can be more than 0.
bool TakesCpuWorkspace(Op op);

}  // namespace memplan
