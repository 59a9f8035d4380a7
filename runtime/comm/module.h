// How the loader opens a world that lives in a module.
#pragma once

#include <memory>
#include <string>

#include "runtime/comm/world.h"

namespace memplan {

// What such a module exports under kOpenWorldSymbol. `version` is the caller's,
// since the two sides share C++ types. NCCL's module finds MPI's world in
// `world`, and wraps it. A failure's message lasts until the next call.
using OpenWorldFunction = void (*)(const char* version, const Plan* plan,
                                   const WorldOptions* options,
                                   std::unique_ptr<World>* world,
                                   Status* status);
inline constexpr const char* kOpenWorldSymbol = "MemplanOpenWorld";

// Copies the message from an owner that is about to go.
inline Status Outliving(Status status) {
  thread_local std::string message;
  message = status.message;
  status.message = message.c_str();
  return status;
}

}  // namespace memplan
