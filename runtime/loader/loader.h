// Backends that are modules. Merely linking NVIDIA's libraries costs memory and
// start-up time, so they are loaded only when asked for.
#pragma once

#include <memory>

#include "runtime/comm/world.h"
#include "runtime/core/device.h"

namespace memplan {

// "cpu", and "cuda" if its module loads. Opens no device.
const char* LoadableBackends();

// "threads", and then "mpi" and "nccl" if their modules load.
const char* LoadableTransports();

// Loads the module from `folder`; if that is null, from $MEMPLAN_MODULE_DIR, or
// else from lib/ beside the program's own folder. The processes that a launcher
// started on one host take its visible GPUs in turn.
Status OpenCudaDevice(const char* folder, Device*& device);

// Joins the plan's ranks: by MPI if a launcher started several processes, by
// NCCL if their device is a GPU, and otherwise as threads of this process. Call
// it before making backends, which then take only their rank's share of the
// cores. Borrows the plan's bytes. A process can join a launcher's job once.
Status OpenWorld(const Plan& plan, const WorldOptions& options,
                 std::unique_ptr<World>& world);

}  // namespace memplan
