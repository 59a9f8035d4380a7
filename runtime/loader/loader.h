// Backends that are modules. Merely linking NVIDIA's libraries costs memory and
// start-up time, so they are loaded only when asked for.
#pragma once

#include "runtime/core/device.h"

namespace memplan {

// "cpu" or "cpu, cuda". Loads nothing.
const char* BuiltBackends();

// Loads the module from `folder`; if that is null, from $MEMPLAN_MODULE_DIR, or
// else from lib/ beside the program's own folder.
Status OpenCudaDevice(const char* folder, Device*& device);

}  // namespace memplan
