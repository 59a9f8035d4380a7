#include "planner/driver/layout.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLongestName = 32;
// A buffer's pool is 16 bits in the plan.
constexpr size_t kMaxArenas = std::numeric_limits<uint16_t>::max();
// Thirty years, which the clock can still add.
constexpr double kMaxSeconds = 1e9;
// Never reached, and safe to add to.
constexpr int64_t kEndlessWork = int64_t{1} << 60;
constexpr int64_t kQuickWork = kDefaultWork / 8;

llvm::Error CheckPools(const std::vector<Pool>& pools) {
  llvm::StringSet<> names;
  for (const Pool& pool : pools) {
    const bool plain = llvm::all_of(pool.name, [](char c) {
      return llvm::isAlnum(c) || c == '_' || c == '-';
    });
    // A size without a name is the likely mistake.
    if (!plain || pool.name.empty() || !llvm::isAlpha(pool.name[0]) ||
        pool.name.size() > kLongestName) {
      return BadInput(
          "'{0}' cannot name a pool: write a letter and up to {1} more "
          "letters, digits, '_' or '-', as in --pool sram=256KiB",
          pool.name, kLongestName - 1);
    }
    if (!names.insert(pool.name).second) {
      return BadInput("pool '{0}' is given twice", pool.name);
    }
  }
  return llvm::Error::success();
}

// Pools behind one without a size get only the buffers that ask for them.
llvm::Error CheckReachable(const LayoutTask& task,
                           const std::vector<Pool>& pools) {
  for (size_t i = 0; task.pools.empty() && i + 1 < pools.size(); ++i) {
    if (pools[i].capacity_bytes) continue;
    return BadInput(
        "pool '{0}' has no size, so nothing would be left for '{1}'; give it "
        "one, or list the pools from the fastest to the slowest",
        pools[i].name, pools[i + 1].name);
  }
  return llvm::Error::success();
}

llvm::Error CheckUnderCap(const Problem& problem, int64_t cap_bytes) {
  for (const Buffer& buffer : problem.buffers) {
    const int64_t bytes = NeededBytes(buffer);
    if (bytes > cap_bytes) {
      return BadInput(
          "buffer '{0}' has {1:N} bytes, more than the {2:N} of "
          "--max-allocation, and a buffer cannot be split; raise the cap or "
          "make the buffer smaller",
          Printable(buffer.name), bytes, cap_bytes);
    }
    if (bytes > 0 && buffer.pinned_offset.value_or(0) + bytes > cap_bytes) {
      return BadInput(
          "buffer '{0}' is pinned at {1:N} and so ends past the {2:N} bytes of "
          "--max-allocation; move it or raise the cap",
          Printable(buffer.name), *buffer.pinned_offset, cap_bytes);
    }
  }
  return llvm::Error::success();
}

int64_t WorkLimit(const PlanOptions& options, int64_t default_work) {
  if (options.time_limit_seconds) return kEndlessWork;
  if ((options.arena_budget || options.capacity) && !options.smallest) {
    return kBudgetWork;
  }
  // Twice, so that the first search is the one that no limit would have had.
  const bool limited =
      options.max_allocation ||
      (!options.pools.empty() && options.pools[0].capacity_bytes);
  return limited ? 2 * default_work : default_work;
}

PoolRequest MakeRequest(LayoutTask& task, const PlanOptions& options,
                        int64_t work_limit,
                        std::optional<Clock::time_point> deadline) {
  PoolRequest request{.cap_bytes = options.max_allocation,
                      .uses = std::move(task.uses),
                      .pools = std::move(task.pools)};
  if (!options.pools.empty()) request.capacities.clear();
  for (const Pool& pool : options.pools) {
    request.capacities.push_back(pool.capacity_bytes);
  }
  if (options.algorithm != Algorithm::kAuto) {
    request.method = options.algorithm == Algorithm::kGreedy
                         ? Method::kGreedyBySize
                         : Method::kApart;
    return request;
  }
  request.search = {.budget_bytes = options.smallest
                                        ? std::nullopt
                                        : ArenaBudget(task.stored, options),
                    .work_limit = work_limit,
                    .threads = options.threads};
  SearchObserver* const observer = options.observer;
  request.search.should_stop = [observer, deadline] {
    return (observer != nullptr && observer->Interrupted()) ||
           (deadline && Clock::now() >= *deadline);
  };
  if (observer != nullptr) {
    request.search.on_progress = [observer](const SearchProgress& progress) {
      observer->Progress(progress);
    };
  }
  return request;
}

fb::Ending EndingOf(SearchEnd end, const PlanOptions& options) {
  if (options.algorithm != Algorithm::kAuto) return fb::Ending::kNotSearched;
  if (end == SearchEnd::kAnswered) return fb::Ending::kAnswered;
  if (end == SearchEnd::kWorkLimit) return fb::Ending::kWorkLimit;
  return options.observer != nullptr && options.observer->Interrupted()
             ? fb::Ending::kInterrupted
             : fb::Ending::kTimeLimit;
}

// A pool's name, or NAME.0, NAME.1, ... where it is split. A list's own pools
// may have any name, so a number is skipped if one has it.
std::vector<std::string> NameArenas(const PoolPlacement& placement,
                                    std::vector<Pool> pools) {
  if (pools.empty()) pools.push_back({kDefaultPool});
  llvm::StringSet<> taken;
  for (const Pool& pool : pools) taken.insert(pool.name);
  std::vector<size_t> counts(pools.size());
  for (const PoolPlacement::PlacedArena& arena : placement.arenas)
    ++counts[arena.pool];
  std::vector<size_t> numbers(pools.size());
  std::vector<std::string> names;
  for (const PoolPlacement::PlacedArena& arena : placement.arenas) {
    std::string name = pools[arena.pool].name;
    while (counts[arena.pool] > 1 && !taken.insert(name).second) {
      name = Format("{0}.{1}", pools[arena.pool].name, numbers[arena.pool]++);
    }
    names.push_back(std::move(name));
  }
  return names;
}

}  // namespace

llvm::Error CheckLayoutOptions(const PlanOptions& options) {
  if (options.max_allocation && *options.max_allocation < 1) {
    return BadInput("--max-allocation must be at least one byte");
  }
  if (options.target_threads &&
      !TraitsOf(options.target.value_or(fb::Target::kCpu)).is_cpu) {
    return BadInput("--target-threads is for --target cpu, not {0}",
                    kTargets[static_cast<size_t>(*options.target)].name);
  }
  const double seconds = options.time_limit_seconds.value_or(0);
  if (!(seconds >= 0 && seconds <= kMaxSeconds)) {
    return BadInput("--time-limit must be from 0 to 10^9 seconds");
  }
  return CheckPools(options.pools);
}

std::optional<int64_t> ArenaRoom(const StoredLayout& stored,
                                 const PlanOptions& options) {
  if (!options.capacity) return options.arena_budget;
  const int64_t left =
      *options.capacity - options.reserve - stored.state_bytes -
      stored.workspace_bytes -
      (options.weights_in_rom.value_or(false) ? 0 : stored.weight_bytes);
  return std::min(left, options.arena_budget.value_or(left));
}

std::optional<int64_t> ArenaBudget(const StoredLayout& stored,
                                   const PlanOptions& options) {
  const std::optional<int64_t> room = ArenaRoom(stored, options);
  return room && *room < 0 ? 0 : room;
}

LayoutSearch::LayoutSearch(const PlanOptions& options, size_t programs,
                           bool frugal)
    : options_(options),
      observer_(options.algorithm == Algorithm::kAuto ? options.observer
                                                      : nullptr),
      programs_left_(static_cast<int64_t>(programs)),
      frugal_(frugal),
      shared_work_(frugal ? std::max(kDefaultWork / programs_left_, kQuickWork)
                          : kDefaultWork) {
  if (observer_ != nullptr) observer_->Begin();
  if (options.time_limit_seconds) {
    last_deadline_ =
        Clock::now() +
        std::chrono::duration_cast<Clock::duration>(
            std::chrono::duration<double>(*options.time_limit_seconds));
  }
}

LayoutSearch::~LayoutSearch() {
  if (observer_ != nullptr) observer_->End();
}

void LayoutSearch::NextProgram() {
  tallest_bytes_ = std::max(tallest_bytes_, latest_bytes_);
  if (!last_deadline_) return;
  const Clock::time_point now = Clock::now();
  deadline_ = now + (*last_deadline_ - now) / programs_left_--;
}

llvm::Expected<ArenaLayout> LayoutSearch::Place(LayoutTask task,
                                                Effort effort) {
  if (frugal_ && effort != Effort::kQuick) {
    latest_bytes_ = LivePeak(task.problem) + task.stored.weight_bytes +
                    task.stored.state_bytes;
  }
  const int64_t work_limit =
      effort == Effort::kQuick
          ? kQuickWork
          : WorkLimit(options_, latest_bytes_ > tallest_bytes_ ? kDefaultWork
                                                               : shared_work_);
  return Run(std::move(task), work_limit);
}

llvm::Expected<ArenaLayout> LayoutSearch::PlaceWithin(LayoutTask task,
                                                      int64_t work_limit,
                                                      bool timed) {
  deadline_.reset();
  if (timed && last_deadline_) {
    const Clock::time_point now = Clock::now();
    deadline_ = now + (*last_deadline_ - now) / 2;
    work_limit = kEndlessWork;
  }
  return Run(std::move(task), work_limit);
}

llvm::Expected<ArenaLayout> LayoutSearch::Run(LayoutTask task,
                                              int64_t work_limit) {
  MEMPLAN_RETURN_IF_ERROR(CheckReachable(task, options_.pools));
  if (options_.max_allocation) {
    MEMPLAN_RETURN_IF_ERROR(
        CheckUnderCap(task.problem, *options_.max_allocation));
  }
  ArenaLayout layout;
  layout.placement = PlaceInPools(
      task.problem, MakeRequest(task, options_, work_limit, deadline_));
  if (layout.placement.arenas.size() > kMaxArenas) {
    return BadInput(
        "this takes {0:N} arenas, and a plan holds at most {1:N}; raise "
        "--max-allocation or name fewer pools",
        layout.placement.arenas.size(), kMaxArenas);
  }
  layout.problem = std::move(task.problem);
  layout.storages = std::move(task.storages);
  layout.stored = std::move(task.stored);
  layout.arena_names = NameArenas(layout.placement, options_.pools);
  layout.as_given_bytes = layout.placement.live_peak_bytes;
  layout.ending = EndingOf(layout.placement.end, options_);
  if (options_.algorithm == Algorithm::kAuto && work_limit != kEndlessWork) {
    layout.work_limit = work_limit;
  }
  return layout;
}

llvm::Expected<std::vector<ArenaLayout>> LayOut(std::vector<LayoutTask> tasks,
                                                const PlanOptions& options) {
  LayoutSearch search(options, tasks.size());
  std::vector<ArenaLayout> layouts;
  for (LayoutTask& task : tasks) {
    search.NextProgram();
    MEMPLAN_ASSIGN_OR_RETURN(layouts.emplace_back(),
                             search.Place(std::move(task), Effort::kFull));
  }
  return layouts;
}

}  // namespace memplan
