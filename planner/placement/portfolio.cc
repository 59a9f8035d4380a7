// The search goes in rounds. A round's turns are dealt, and their results
// taken in, in a fixed order on one thread; only the turns themselves run in
// parallel, each on its own state. So threads cannot change the result.
#include "planner/placement/portfolio.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <future>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "planner/placement/heuristics.h"
#include "planner/placement/part.h"
#include "planner/placement/strategies.h"

namespace memplan {
namespace {

// Calls `task` with each of 0 to count - 1, on the caller's thread and others.
// 0 threads is one for each core.
template <typename Task>
void InParallel(size_t count, unsigned threads, Task task) {
  if (threads == 0) threads = std::thread::hardware_concurrency();
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min<size_t>(threads, count)) {
    others.push_back(std::async(drain));
  }
  drain();
  for (std::future<void>& other : others) other.get();
}

// A part with more buffers is cut, if that is harmless.
constexpr size_t kLongPart = 32'768;
constexpr size_t kMaxStrategySets = 12;
// A turn's work grows with the part's failures, from this to 64 times as much.
constexpr int64_t kShortestTurn = 32'000;
constexpr int kMaxDoublings = 6;
// For preparing a buffer, reading and checking it. Leaves a very long list less
// for its search, so that the whole command stays within seconds.
constexpr int64_t kWorkPerBuffer = 700;
// Spent even on an arena that is within its budget: it settles small problems.
constexpr int64_t kLeastWork = 30'000'000;

// A part, and how far the search has come with it.
struct Site {
  Part part;
  std::vector<int64_t> offsets;
  int64_t size_bytes = INT64_MAX;
  // With a ground, this holds only for the part as it was cut.
  int64_t floor_bytes = 0;
  std::unique_ptr<StrategySet> strategies;
  size_t next_member = 0;
  int rounds = 0;
  // The most that a turn has cost.
  int64_t turn_work = 0;
};

// The live peak, or the top of a pinned buffer.
int64_t PlainFloor(const Part& part) {
  int64_t floor = std::ranges::max(part.load);
  for (const Buffer& buffer : part.problem.buffers) {
    floor =
        std::max(floor, buffer.pinned_offset.value_or(0) + buffer.size_bytes);
  }
  return floor;
}

class Portfolio {
 public:
  Portfolio(const Problem& problem, const SearchOptions& options)
      : problem_(problem), options_(options) {
    for (const Buffer& buffer : problem.buffers) {
      offsets_.push_back(buffer.pinned_offset.value_or(0));
    }
  }

  SearchResult Run() && {
    Begin();
    std::optional<SearchEnd> end;
    while (!(end = Ending())) {
      const Site& tallest = sites_[ranking_.begin()->second];
      if (tallest.floor_bytes >= tallest.size_bytes) {
        UndoCuts();
      } else {
        PlayRound();
      }
    }
    Collect();
    const int64_t size_bytes = Height(problem_, offsets_);
    return {{std::move(offsets_), size_bytes, size_bytes <= floor_bytes_},
            floor_bytes_,
            *end,
            work_};
  }

 private:
  struct Turn {
    size_t site = 0;
    size_t member = 0;
    TurnResult result;
  };

  void Begin() {
    std::vector<Part> parts = SplitIntoParts(problem_);
    for (const Part& part : parts) {
      floor_bytes_ = std::max(floor_bytes_, PlainFloor(part));
    }
    for (Part& part : parts) {
      std::vector<Part> pieces;
      work_ += kWorkPerBuffer * std::ssize(part.ids);
      if (SuitsCutting(part)) {
        pieces = CutPart(part, floor_bytes_, offsets_);
      }
      if (pieces.empty()) sites_.push_back({std::move(part)});
      for (Part& piece : pieces) sites_.push_back({std::move(piece)});
    }
    parts.clear();

    RunHeuristics([](const Site&) { return std::vector{Heuristic::kSkyline}; });
    RunHeuristics([&](const Site& site) {
      return site.size_bytes > floor_bytes_ ? FallbackHeuristics(site.part)
                                            : std::vector<Heuristic>();
    });
  }

  // Slots and hints serve only a whole part.
  bool SuitsCutting(const Part& part) const {
    return part.ids.size() > kLongPart && part.plain && !part.hinted &&
           Height(part.problem, FillSlots(part)) >
               floor_bytes_ + floor_bytes_ / 8;
  }

  template <typename Choose>
  void RunHeuristics(Choose choose) {
    std::vector<Turn> turns;
    for (size_t site = 0; site < sites_.size(); ++site) {
      for (const Heuristic heuristic : choose(sites_[site])) {
        turns.push_back({site, static_cast<size_t>(heuristic)});
      }
    }
    InParallel(turns.size(), options_.threads, [&](size_t i) {
      auto& [site, heuristic, result] = turns[i];
      result.offsets = RunHeuristic(
          sites_[site].part, static_cast<Heuristic>(heuristic), result.work);
    });
    TakeIn(turns);
  }

  // What crosses a cut lies below the floor.
  int64_t size_bytes() const {
    return std::max(floor_bytes_,
                    ranking_.empty() ? 0 : -ranking_.begin()->first);
  }

  // Once the budget is met or out of reach, the optimum is the goal.
  bool ChasingBudget() const {
    return options_.budget_bytes && floor_bytes_ <= *options_.budget_bytes &&
           *options_.budget_bytes < size_bytes();
  }

  int64_t goal_bytes() const {
    return ChasingBudget() ? *options_.budget_bytes : floor_bytes_;
  }

  int64_t work_limit() const {
    if (!options_.budget_bytes || ChasingBudget()) return options_.work_limit;
    const bool fits = size_bytes() <= *options_.budget_bytes;
    return std::min(options_.work_limit, fits ? kLeastWork : kDefaultWork);
  }

  std::optional<SearchEnd> Ending() const {
    if (size_bytes() <= floor_bytes_) return SearchEnd::kAnswered;
    if (options_.on_progress) {
      options_.on_progress({size_bytes(), floor_bytes_, work_});
    }
    if (options_.ShouldStop()) return SearchEnd::kStopped;
    if (work_ < work_limit()) return std::nullopt;
    return options_.budget_bytes && !ChasingBudget() ? SearchEnd::kAnswered
                                                     : SearchEnd::kWorkLimit;
  }

  // Only the tallest part counts, so it is served first; but while it still
  // yields to few turns, the next ones will soon count too.
  std::vector<Turn> Deal() {
    std::vector<Turn> turns;
    int64_t expected_work = work_;
    for (const auto& [negated_size, index] : ranking_) {
      Site& site = sites_[index];
      if (site.size_bytes <= std::max(goal_bytes(), site.floor_bytes)) break;
      if (!site.strategies) {
        site.strategies = std::make_unique<StrategySet>(site.part, site.rounds);
        work_ += site.strategies->setup_work();
        expected_work += site.strategies->setup_work();
      }
      const size_t share = std::min(site.strategies->size(),
                                    size_t{2} << std::min(site.rounds++, 8));
      for (size_t i = 0; i < share; ++i) {
        turns.push_back({index, site.next_member++ % site.strategies->size()});
        expected_work += site.turn_work;
        if (turns.size() == kMaxStrategies ||
            (turns.size() % 2 == 0 && expected_work >= work_limit())) {
          return turns;
        }
      }
    }
    return turns;
  }

  // Keeps the memory of many parts from adding up.
  void ReleaseIdleStrategies(const std::vector<Turn>& turns) {
    for (const Turn& turn : turns) active_.insert(turn.site);
    if (active_.size() <= kMaxStrategySets) return;
    std::erase_if(active_, [&](size_t site) {
      if (std::ranges::count(turns, site, &Turn::site) > 0) return false;
      sites_[site].strategies.reset();
      return true;
    });
  }

  void PlayRound() {
    std::vector<Turn> turns = Deal();
    ReleaseIdleStrategies(turns);
    InParallel(turns.size(), options_.threads, [&](size_t i) {
      if (options_.ShouldStop()) return;
      const Site& site = sites_[turns[i].site];
      turns[i].result = site.strategies->Turn(
          turns[i].member,
          {site.size_bytes, std::max(goal_bytes(), site.floor_bytes)},
          std::max(kShortestTurn << std::min(site.rounds - 1, kMaxDoublings),
                   std::min(site.turn_work / 2, kShortestTurn << 8)));
    });
    TakeIn(turns);
  }

  void TakeIn(std::vector<Turn>& turns) {
    for (auto& [index, member, result] : turns) {
      Site& site = sites_[index];
      work_ += result.work + 1;
      site.turn_work = std::max(site.turn_work, result.work);
      site.floor_bytes = std::max(site.floor_bytes, result.floor_bytes);
      if (site.part.ground.empty()) {
        floor_bytes_ = std::max(floor_bytes_, site.floor_bytes);
      }
      if (!result.offsets.empty()) Offer(index, std::move(result.offsets));
    }
  }

  void Offer(size_t index, std::vector<int64_t> offsets) {
    Site& site = sites_[index];
    const int64_t bytes = Height(site.part.problem, offsets);
    if (bytes >= site.size_bytes) return;
    ranking_.erase({-site.size_bytes, index});
    ranking_.emplace(-bytes, index);
    site.size_bytes = bytes;
    site.offsets = std::move(offsets);
  }

  void Collect() {
    for (const Site& site : sites_) {
      for (size_t i = 0; i < site.offsets.size(); ++i) {
        offsets_[site.part.ids[i]] = site.offsets[i];
      }
    }
  }

  // For when the cuts are all that holds the arena up.
  void UndoCuts() {
    Collect();
    sites_.clear();
    ranking_.clear();
    active_.clear();
    for (Part& part : SplitIntoParts(problem_)) {
      std::vector<int64_t> offsets;
      for (const BufferId id : part.ids) {
        offsets.push_back(offsets_[id]);
      }
      sites_.push_back({std::move(part)});
      Offer(sites_.size() - 1, std::move(offsets));
    }
  }

  const Problem& problem_;
  const SearchOptions& options_;
  std::vector<Site> sites_;
  // The sites, tallest first: negated sizes and indices.
  std::set<std::pair<int64_t, size_t>> ranking_;
  // The sites that have their strategies.
  std::set<size_t> active_;
  // Current only for buffers of no site, until Collect().
  std::vector<int64_t> offsets_;

  int64_t floor_bytes_ = 0;
  int64_t work_ = 0;
};

}  // namespace

SearchResult Search(const Problem& problem, const SearchOptions& options) {
  return Portfolio(problem, options).Run();
}

}  // namespace memplan
