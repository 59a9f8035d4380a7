#include "profiler/ranks/team.h"

#include <algorithm>
#include <new>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "profiler/verify/names.h"
#include "runtime/loader/loader.h"
#include "schema/error.h"

namespace memplan {
namespace {

llvm::Error WorkWithinMemory(llvm::function_ref<llvm::Error(Peers&)> work,
                             Peers& peers) {
  try {
    return work(peers);
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory");
  }
}

}  // namespace

llvm::Expected<Team> Team::Open(const Plan& plan, const WorldOptions& options) {
  Team team;
  team.rank_count_ = plan.rank_count();
  MEMPLAN_RETURN_IF_ERROR(ToError(OpenWorld(plan, options, team.world_)));
  return team;
}

llvm::Error Team::OnEachRank(llvm::function_ref<llvm::Error(Peers&)> work) {
  const auto count = static_cast<int>(ranks().size());
  std::vector<std::optional<JobFailure>> failures(count);
  const auto fail = [&](int local, llvm::Error error) {
    failures[local] = JobFailure::Of(std::move(error), ranks()[local]);
    failures[local]->Announce(*world_);
  };
  const auto serve = [&](int local) {
    Peers peers(*world_, ranks()[local], rank_count_);
    if (llvm::Error error = WorkWithinMemory(work, peers)) {
      fail(local, std::move(error));
    }
  };
  if (count == 1) {
    serve(0);
  } else {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (int local = 0; local < count; ++local) {
      try {
        threads.emplace_back(serve, local);
      } catch (const std::system_error& error) {
        fail(local,
             EnvironmentFailure("cannot start its thread: {0}", error.what()));
        break;
      }
    }
  }
  std::erase(failures, std::nullopt);
  if (failures.empty()) return llvm::Error::success();
  const auto cause = std::ranges::min_element(
      failures, {}, [](const auto& failure) { return failure->echo; });
  failed_ = true;
  return (*cause)->AsError(rank_count_ > 1);
}

llvm::Error Team::End(llvm::Error outcome) {
  if (failed_) return outcome;
  if (!outcome) {
    return OnEachRank(
        [&](Peers& peers) { return ToError(world_->Leave(peers.rank())); });
  }
  const JobFailure failure = JobFailure::Of(std::move(outcome), ranks()[0]);
  failure.Announce(*world_);
  return failure.AsError(false);
}

}  // namespace memplan
