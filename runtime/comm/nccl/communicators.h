// This rank's NCCL communicators. None blocks, so each can be aborted.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "runtime/comm/process_world.h"
#include "runtime/core/plan.h"
#include "runtime/cuda/gpu.h"

namespace memplan::comm {

class NcclCommunicators {
 public:
  // Borrows the world, whose one rank this is, and the GPU.
  NcclCommunicators(ProcessWorld& world, const cuda::Gpu& gpu)
      : world_(&world), gpu_(&gpu), rank_(world.local_ranks()[0]) {}
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators() { Abort(); }

  // One for each of the plan's groups that this rank is in.
  Status Create(const Plan& plan);
  Status Close();
  // Ends their kernels, and with them all use of this rank's memory.
  void Abort();

  // The backend whose graphs may hold their transfers, or null. NCCL cannot end
  // a communicator while such a graph exists, so the last one's are dropped.
  void SetUser(Backend* backend);

  const cuda::Gpu& gpu() const { return *gpu_; }
  // Of all the groups, in order.
  std::span<const uint32_t> partners() const { return partners_; }
  ncclComm_t Of(uint32_t group) const { return groups_.at(group).handle; }

  // Waits out ncclInProgress, which `call` may have returned as `result`.
  Status Settle(uint32_t group, std::span<const uint32_t> partners,
                ncclResult_t result, const char* call);

  // Fails the job if a communicator has met an error in the background.
  Status CheckAll(std::span<const uint32_t> partners);

 private:
  struct Group {
    std::span<const uint32_t> members;
    ncclComm_t handle = nullptr;
  };

  Status Join(uint32_t index, std::span<const uint32_t> members);
  Status Check(ncclResult_t result, const char* call,
               std::span<const uint32_t> partners);

  ProcessWorld* world_;
  const cuda::Gpu* gpu_;
  uint32_t rank_;
  Backend* user_ = nullptr;
  std::vector<uint32_t> partners_;
  std::map<uint32_t, Group> groups_;
};

}  // namespace memplan::comm
