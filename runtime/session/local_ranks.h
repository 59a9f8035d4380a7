// The ranks of a job that this process runs: all of them, as threads, or one
// if a launcher such as mpirun started the process.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "runtime/session/peers.h"

namespace memplan {

// Turns what the standard library throws into an error.
llvm::Error CatchExceptions(llvm::function_ref<llvm::Error()> work);

class LocalRanks {
 public:
  // Every process of the job opens one.
  static llvm::Expected<LocalRanks> Open(const Plan& plan,
                                         const WorldOptions& options);

  const char* transport_name() const { return world_->name(); }
  // Consecutive, and in order.
  std::span<const uint32_t> numbers() const { return world_->local_ranks(); }
  // Rank 0 is the one that gets the results.
  bool has_rank_zero() const { return numbers()[0] == 0; }

  // Calls `work` for each rank here, all at once, and for the first on the
  // calling thread. A failure on any rank of the job ends the others, and the
  // error is that failure's. After one, only a job of one rank can go on.
  llvm::Error OnEachRank(llvm::function_ref<llvm::Error(Peers&)> work);

  // Fails in every process unless all have the same digest of `what`.
  llvm::Error CheckAgreement(uint64_t digest, const char* what);

  // The last call, with how this process has fared. Returns how the job has.
  llvm::Error End(llvm::Error outcome);

 private:
  LocalRanks() = default;

  std::unique_ptr<World> world_;
  // One for each rank here.
  std::vector<Peers> peers_;
  // Every rank has been told.
  // Only ranks that do not can go on after a failure.
  bool communicates_ = false;
  bool failed_ = false;
};

}  // namespace memplan
