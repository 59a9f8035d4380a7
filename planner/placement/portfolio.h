// The best placement that a given effort finds.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "planner/placement/place.h"
#include "planner/placement/problem.h"

namespace memplan {

// Work is counted in elementary steps, never timed, so that a result does not
// depend on the machine. One core does a few hundred million a second.
constexpr int64_t kDefaultWork = 1'500'000'000;
constexpr int64_t kBudgetWork = 30'000'000'000;

struct SearchProgress {
  int64_t size_bytes = 0;
  int64_t floor_bytes = 0;
  int64_t work = 0;
};

struct SearchOptions {
  // The search ends soon after the arena is at most this. Once it provably
  // cannot be, the optimum is sought with the default work at most.
  std::optional<int64_t> budget_bytes;
  // The first answer is found whatever this says.
  int64_t work_limit = kDefaultWork;
  // 0 is one for each core. The result is the same for any number.
  unsigned threads = 0;
  // Polled often, from any thread. Once true, the best so far is returned.
  std::function<bool()> should_stop;
  // Called on the caller's thread, before each round of the search.
  std::function<void(const SearchProgress&)> on_progress;

  bool ShouldStop() const { return should_stop && should_stop(); }
};

enum class SearchEnd : uint8_t {
  // Optimal, within the budget, or proved to exceed it.
  kAnswered,
  kWorkLimit,
  kStopped,
};

struct SearchResult {
  // Valid however the search ended, unless pinned buffers collide.
  Placement placement;
  // Proved: no placement is smaller. At least the live peak.
  int64_t floor_bytes = 0;
  SearchEnd end = SearchEnd::kAnswered;
  int64_t work = 0;
};

SearchResult Search(const Problem& problem, const SearchOptions& options = {});

}  // namespace memplan
