// The ranks of one job, as a process that runs some of them sees them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/core/device.h"
#include "runtime/core/plan.h"
#include "runtime/core/transport.h"

namespace memplan {

// Each local rank calls it from a thread of its own. A failure's message names
// the rank at fault, and lasts as long as the world.
class World {
 public:
  virtual ~World() = default;

  // "threads", "mpi" or "nccl".
  virtual const char* name() const = 0;

  // In order: all of them for threads, and one for a process of a launcher.
  virtual std::span<const uint32_t> local_ranks() const = 0;

  // Every rank of the job connects at the same time, and may do so again once
  // its last transport is gone. The transport borrows the backend, and uses it
  // only from the first run on.
  virtual Status Connect(uint32_t rank, Backend& backend,
                         std::unique_ptr<Transport>& transport) = 0;

  // Messages between the ranks' hosts, outside the plan's steps. Those with the
  // same ends and tag arrive in order. Post copies, and does not wait.
  virtual Status Post(uint32_t from, uint32_t to, uint32_t tag,
                      std::span<const std::byte> bytes) = 0;
  virtual Status Collect(uint32_t from, uint32_t to, uint32_t tag,
                         std::vector<std::byte>& bytes) = 0;

  // The rank cannot go on. Whatever the others wait for fails with `reason`.
  virtual void Abandon(uint32_t rank, const char* reason) = 0;

  // Every rank's last call. Returns when all have made it, or one has failed.
  virtual Status Leave(uint32_t rank) = 0;
};

// Tags of Post are below this.
inline constexpr uint32_t kMessageTags = 16384;

struct WorldOptions {
  // Borrowed.
  Device* device = nullptr;
  // Processes that give different values hold different plans.
  uint64_t plan_digest = 0;
  // The longest that a rank waits for another.
  double timeout_seconds = 300;
};

// All of the plan's ranks, in this process and on one device. Borrows the plan.
std::unique_ptr<World> MakeThreadWorld(const Plan& plan,
                                       const WorldOptions& options);

// What the module of a world exports under kOpenWorldSymbol. `version` is the
// caller's, since the two sides share C++ types. NCCL's module finds MPI's
// world in `world`, and wraps it. A failure's message lasts until the next
// call.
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
