#include "planner/placement/pools/packer.h"

#include <algorithm>
#include <utility>

namespace memplan {
namespace {

// What setting up a search and visiting a node cost, in a search's units.
constexpr int64_t kCallWork = 10'000;
constexpr int64_t kNodeWork = 100;

void KeepBetter(SearchResult other, SearchResult& best) {
  best.floor_bytes = std::max(best.floor_bytes, other.floor_bytes);
  if (other.placement.size_bytes < best.placement.size_bytes) {
    best.placement = std::move(other.placement);
  }
}

}  // namespace

Packer::Packer(const Problem& problem, Method method, SearchOptions options)
    : problem_(&problem),
      method_(method),
      options_(std::move(options)),
      work_left_(options_.work_limit) {}

int64_t Packer::Share(int64_t parts) const {
  return std::clamp<int64_t>(work_left_, 0, 2 * kDefaultWork) / parts;
}

bool Packer::Step(int64_t reserved_work) {
  work_left_ -= kNodeWork;
  if (options_.ShouldStop()) end_ = SearchEnd::kStopped;
  return end_ != SearchEnd::kStopped && work_left_ > reserved_work;
}

bool Packer::GoesOn(int64_t work) {
  if (options_.ShouldStop()) grace_work_ -= work;
  if (overdue()) end_ = SearchEnd::kStopped;
  return !overdue();
}

SearchResult Packer::Run(const Problem& part,
                         std::optional<int64_t> budget_bytes, int64_t work) {
  SearchResult result;
  if (method_ == Method::kSearch) {
    SearchOptions options = options_;
    options.budget_bytes = budget_bytes;
    options.work_limit = std::max<int64_t>(std::min(work, work_left_), 0);
    result = Search(part, options);
  } else {
    result.placement =
        method_ == Method::kApart ? PlaceApart(part) : PlaceGreedyBySize(part);
  }
  work_left_ -= result.work + kCallWork;
  end_ = std::max(end_, result.end);
  return result;
}

Packed Packer::Pack(Ids ids, std::optional<int64_t> goal_bytes,
                    std::optional<int64_t> limit_bytes, int64_t work) {
  std::ranges::sort(ids);
  // A million buffers are not copied for nothing.
  const bool whole = ids.size() == problem_->buffers.size();
  const Problem copy = whole ? Problem() : Subproblem(*problem_, ids);
  const Problem& part = whole ? *problem_ : copy;

  if (goal_bytes && limit_bytes && *goal_bytes >= *limit_bytes) {
    goal_bytes = std::exchange(limit_bytes, std::nullopt);
  }
  int64_t first_work = limit_bytes ? work / 2 : work;
  if (limit_bytes && !goal_bytes) first_work = std::min(first_work, Share(2));
  SearchResult best = Run(part, goal_bytes, first_work);
  const auto could_reach = [&](int64_t bytes) {
    return method_ == Method::kSearch && end_ != SearchEnd::kStopped &&
           best.floor_bytes <= bytes && best.placement.size_bytes > bytes;
  };
  if (limit_bytes && could_reach(*limit_bytes)) {
    KeepBetter(Run(part, limit_bytes, work / 2), best);
  }
  // Under a time limit, a size that does not bind must not end the search.
  if (whole && limit_bytes && !goal_bytes && work > kBudgetWork &&
      best.placement.size_bytes <= *limit_bytes &&
      could_reach(best.floor_bytes)) {
    end_ = SearchEnd::kAnswered;
    KeepBetter(Run(part, std::nullopt, work), best);
  }

  Packed packed{.floor_bytes = best.floor_bytes};
  packed.arenas.push_back({std::move(ids), std::move(best.placement.offsets),
                           best.placement.size_bytes});
  return packed;
}

void Packer::Tighten(Arenas& arenas, int64_t work) {
  for (Arena& arena : arenas) {
    if (overdue()) return;
    const int64_t share = work / std::ssize(arenas);
    // A search for the optimum may never end, and then no other would start.
    Packed packed = Pack(arena.ids, std::nullopt, std::nullopt,
                         std::min(share, kBudgetWork));
    if (packed.arenas[0].size_bytes < arena.size_bytes) {
      arena = std::move(packed.arenas[0]);
    }
  }
}

}  // namespace memplan
