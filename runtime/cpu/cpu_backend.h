#pragma once

#include <memory>

#include "runtime/core/device.h"

namespace memplan {

// Runs every primitive on the host. 0 threads are the rank's share of the
// cores.
std::unique_ptr<Backend> MakeCpuBackend(uint32_t threads = 0);

// The workspace with which a step can keep up to `threads` busy. It is the same
// on every machine. The operands need no `data`.
int64_t CpuWorkspaceBytes(const Call& call, uint32_t threads);

// Whether that can be more than 0.
bool TakesCpuWorkspace(Op op);

Device& CpuDevice();

// Backends made from now on take one share of the cores. $OMP_NUM_THREADS, if
// it is set, is the number for a whole process.
void ShareCores(uint32_t ranks_in_process, uint32_t processes_on_host);

}  // namespace memplan
