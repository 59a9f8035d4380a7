// The ranks of a job that this process runs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "profiler/measure/peers.h"

namespace memplan {

class Team {
 public:
  // Every process of a launcher opens one.
  static llvm::Expected<Team> Open(const Plan& plan,
                                   const WorldOptions& options);

  const char* transport_name() const { return world_->name(); }
  std::span<const uint32_t> ranks() const { return world_->local_ranks(); }
  // Whether rank 0, which gets the results, is here.
  bool leads() const { return ranks()[0] == 0; }

  // Calls `work` for each rank here, all at once. A failure on any rank of the
  // job ends the others, and the error is that failure's, kind and all. A
  // session belongs to the thread that loaded it, and so to one call.
  llvm::Error OnEachRank(llvm::function_ref<llvm::Error(Peers&)> work);

  // The last call, with how this process has fared. Returns how the job has.
  llvm::Error End(llvm::Error outcome);

 private:
  Team() = default;

  std::unique_ptr<World> world_;
  uint32_t rank_count_ = 0;
  // Every rank has been told.
  bool failed_ = false;
};

}  // namespace memplan
