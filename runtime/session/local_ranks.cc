#include "runtime/session/local_ranks.h"

#include <algorithm>
#include <exception>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "runtime/loader/loader.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {

llvm::Error CatchExceptions(llvm::function_ref<llvm::Error()> work) try {
  return work();
} catch (const std::bad_alloc&) {
  return EnvironmentFailure("out of memory");
} catch (const std::exception& exception) {
  return EnvironmentFailure("out of memory or threads: {0}", exception.what());
}

llvm::Expected<LocalRanks> LocalRanks::Open(const Plan& plan,
                                            const WorldOptions& options) {
  LocalRanks ranks;
  MEMPLAN_RETURN_IF_ERROR(ToError(OpenWorld(plan, options, ranks.world_)));
  ranks.communicates_ =
      plan.rank_count() > 1 || !plan.ProgramOfRank(0).communicators.empty();
  ranks.peers_.reserve(ranks.numbers().size());
  for (const uint32_t rank : ranks.numbers()) {
    ranks.peers_.emplace_back(*ranks.world_, rank, plan.rank_count());
  }
  return ranks;
}

llvm::Error LocalRanks::OnEachRank(
    llvm::function_ref<llvm::Error(Peers&)> work) {
  const uint32_t rank_count = peers_[0].rank_count();
  if (failed_ && communicates_) {
    return ToError({Code::kRankLost, "an earlier failure has ended the ranks"});
  }
  std::vector<std::optional<JobFailure>> failures(peers_.size());
  const auto attempt = [&](size_t local,
                           llvm::function_ref<llvm::Error()> action) {
    llvm::Error error = CatchExceptions(action);
    if (!error) return;
    failures[local] = JobFailure::Of(std::move(error), numbers()[local]);
    failures[local]->Announce(*world_);
  };
  std::vector<std::jthread> threads;
  attempt(0, [&] {
    for (size_t local = 1; local < peers_.size(); ++local) {
      threads.emplace_back(
          [&, local] { attempt(local, [&] { return work(peers_[local]); }); });
    }
    return work(peers_[0]);
  });
  threads.clear();
  std::erase(failures, std::nullopt);
  if (failures.empty()) return llvm::Error::success();
  const auto cause = std::ranges::min_element(
      failures, {}, [](const auto& failure) { return failure->echo; });
  failed_ = true;
  // A lone rank's next call must not find the messages that it left itself.
  peers_[0] = Peers(*world_, numbers()[0], rank_count);
  return (*cause)->AsError(rank_count > 1);
}

llvm::Error LocalRanks::CheckAgreement(uint64_t digest, const char* what) {
  if (peers_.size() == peers_[0].rank_count()) return llvm::Error::success();
  return OnEachRank([&](Peers& peers) -> llvm::Error {
    uint64_t first = digest;
    MEMPLAN_RETURN_IF_ERROR(
        peers.Broadcast(std::as_writable_bytes(std::span(&first, 1))));
    if (digest == first) return Barrier(&peers);
    return BadInput(
        "its {0} differ from rank 0's; give every process the same flags and "
        "files",
        what);
  });
}

llvm::Error LocalRanks::End(llvm::Error outcome) {
  if (failed_) return outcome;
  if (!outcome) {
    return OnEachRank(
        [&](Peers& peers) { return ToError(world_->Leave(peers.rank())); });
  }
  const JobFailure failure = JobFailure::Of(std::move(outcome), numbers()[0]);
  failure.Announce(*world_);
  return failure.AsError(false);
}

}  // namespace memplan
