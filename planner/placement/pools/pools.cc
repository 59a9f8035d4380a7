#include "planner/placement/pools/pools.h"

#include <algorithm>
#include <future>
#include <utility>

#include "planner/placement/pools/load.h"
#include "planner/placement/pools/split.h"
#include "planner/placement/pools/tiers.h"

namespace memplan {
namespace {

// Free buffers. About 20 always finish; up to here, many problems do.
constexpr size_t kMostToEnumerate = 48;
constexpr size_t kFewestForAThread = 100'000;

// With all buffers live at once, no step below lets two share.
Problem AllLiveAtOnce(Problem problem) {
  for (Buffer& buffer : problem.buffers) {
    buffer.live = {0, NeededBytes(buffer) > 0 ? 1 : 0};
    buffer.gaps.clear();
  }
  return problem;
}

class PoolPlanner {
 public:
  PoolPlanner(const Problem& problem, const PoolRequest& request)
      : request_(request),
        packer_(problem, request.method, request.search),
        tiers_{problem, request.uses} {
    for (const std::optional<int64_t> capacity : request.capacities) {
      const bool binds = !capacity || request.cap_bytes < capacity;
      rooms_.push_back({capacity, binds ? request.cap_bytes : std::nullopt});
      if (tiers_.rooms.empty() || tiers_.rooms.back().capacity_bytes) {
        tiers_.rooms.push_back(rooms_.back());
      }
    }
    tiers_.bound.resize(rooms_.size());
    for (uint32_t id = 0; id < problem.buffers.size(); ++id) {
      if (!request.tiers.empty() && request.tiers[id]) {
        tiers_.bound[*request.tiers[id]].push_back(id);
      } else if (problem.buffers[id].pinned_offset || tiers_.last() == 0) {
        tiers_.bound[tiers_.last()].push_back(id);
      } else {
        tiers_.free.push_back(id);
      }
    }
  }

  PoolPlacement Run() {
    // Tiers behind the main one hold only what is bound to them.
    for (size_t tier = tiers_.rooms.size(); tier < rooms_.size(); ++tier) {
      behind_.push_back(PackUnderCap(packer_, tiers_.bound[tier], rooms_[tier],
                                     std::nullopt, packer_.Share(4))
                            .arenas);
    }
    const bool small = tiers_.last() > 0 && !tiers_.free.empty() &&
                       tiers_.free.size() <= kMostToEnumerate;
    const bool may_retry =
        !tiers_.free.empty() && tiers_.CapacityFrom(0).has_value();
    TierLayout layout = Fill(FillAim::kWorth, small || may_retry);
    if (may_retry && Overflow(layout) > 0) {
      TierLayout other = Fill(FillAim::kRelief, small);
      if (Overflow(other) < Overflow(layout)) layout = std::move(other);
    }
    if (small) Enumerate(layout);
    layout.insert(layout.end(), behind_.begin(), behind_.end());
    return Describe(layout);
  }

  // Whether live bytes alone show that the capacities are too small.
  bool ShortOfRoom(const Problem& problem, int64_t live_peak_bytes) const {
    int64_t largest_bytes = 0;
    for (size_t tier = 0; tier < rooms_.size(); ++tier) {
      const std::optional<int64_t> capacity = rooms_[tier].capacity_bytes;
      if (!capacity) continue;
      if (LivePeakOf(problem, tiers_.bound[tier]) > *capacity) return true;
      largest_bytes = std::max(largest_bytes, *capacity);
    }
    const std::optional<int64_t> total_bytes = tiers_.CapacityFrom(0);
    if (!total_bytes) return false;
    return live_peak_bytes > *total_bytes ||
           std::ranges::any_of(problem.buffers, [&](const Buffer& buffer) {
             return NeededBytes(buffer) > largest_bytes;
           });
  }

 private:
  int64_t Overflow(const TierLayout& layout) const {
    int64_t bytes = 0;
    for (size_t tier = 0; tier < layout.size(); ++tier) {
      if (rooms_[tier].Holds(layout[tier])) continue;
      bytes += TotalBytes(layout[tier]) - *rooms_[tier].capacity_bytes;
    }
    return bytes;
  }

  // The main tier gets what the others leave of the budget.
  Arenas PackMain(const TierLayout& faster, Ids ids, int64_t work) {
    std::optional<int64_t> goal = request_.search.budget_bytes;
    for (const TierLayout* others : {&faster, &std::as_const(behind_)}) {
      for (const Arenas& arenas : *others) {
        if (goal) goal = std::max<int64_t>(*goal - TotalBytes(arenas), 0);
      }
    }
    Packed packed =
        PackUnderCap(packer_, std::move(ids), tiers_.rooms.back(), goal, work);
    if (rooms_.size() == 1) floor_bytes_ = packed.floor_bytes;
    return std::move(packed.arenas);
  }

  TierLayout Fill(FillAim aim, bool leave_work) {
    TierLayout layout;
    Ids free = tiers_.free;
    for (size_t tier = 0; tier < tiers_.last(); ++tier) {
      layout.push_back(FillTier(packer_, tiers_, tier, free, aim));
      packer_.Tighten(layout.back(), packer_.Share(8));
      free = Without(std::move(free), IdsOf(layout.back()));
    }
    Arenas main = PackMain(layout, Joined(tiers_.bound[tiers_.last()], free),
                           packer_.work_left() / (leave_work ? 2 : 1));
    layout.push_back(std::move(main));
    return layout;
  }

  std::vector<Worth> WorthByTier(const TierLayout& layout) const {
    std::vector<Worth> worths;
    for (const Arenas& arenas : layout) {
      worths.push_back(tiers_.WorthOf(IdsOf(arenas)));
    }
    return worths;
  }

  void Enumerate(TierLayout& layout) {
    const bool fits = Overflow(layout) == 0;
    const std::vector<Worth> worths = WorthByTier(layout);
    EnumeratedTiers found =
        EnumerateTiers(packer_, tiers_, fits ? worths[0] : 0);
    if (!found.best) {
      must_overflow_ = !fits && found.complete;
      return;
    }
    if (fits && WorthByTier(*found.best) <= worths) return;
    layout = std::move(*found.best);
    Arenas probed = std::move(layout.back());
    layout.pop_back();
    for (Arenas& arenas : layout) packer_.Tighten(arenas, packer_.Share(8));
    Arenas main = PackMain(layout, IdsOf(probed), packer_.work_left());
    layout.push_back(TotalBytes(main) <= TotalBytes(probed) ? main : probed);
  }

  PoolPlacement Describe(const TierLayout& layout) const {
    const size_t count = tiers_.problem.buffers.size();
    PoolPlacement result{.pool_of = std::vector<uint32_t>(count),
                         .offsets = std::vector<int64_t>(count),
                         .floor_bytes = floor_bytes_,
                         .overflows = Overflow(layout) > 0,
                         .end = packer_.end()};
    const std::optional<int64_t> capacity = rooms_[0].capacity_bytes;
    result.must_overflow =
        must_overflow_ || (capacity && floor_bytes_ > *capacity);
    for (uint32_t tier = 0; tier < layout.size(); ++tier) {
      for (const Arena& arena : layout[tier]) {
        for (size_t i = 0; i < arena.ids.size(); ++i) {
          result.pool_of[arena.ids[i]] = result.pools.size();
          result.offsets[arena.ids[i]] = arena.offsets[i];
        }
        result.pools.push_back({tier, arena.size_bytes});
        result.total_bytes += arena.size_bytes;
      }
    }
    return result;
  }

  const PoolRequest& request_;
  Packer packer_;
  // Of every tier; `tiers_` ends at the main one.
  std::vector<Room> rooms_;
  TierProblem tiers_;
  TierLayout behind_;
  int64_t floor_bytes_ = 0;
  bool must_overflow_ = false;
};

}  // namespace

PoolPlacement PlaceInPools(const Problem& problem, const PoolRequest& request) {
  // A third of a second for a million buffers, which need not be waited for.
  const bool beside = problem.buffers.size() >= kFewestForAThread &&
                      request.search.threads != 1;
  std::future<int64_t> live_peak =
      std::async(beside ? std::launch::async | std::launch::deferred
                        : std::launch::deferred,
                 [&] { return LivePeak(problem); });
  const bool stretch = request.method == Method::kApart &&
                       (request.cap_bytes || request.capacities[0]);
  const Problem stretched = stretch ? AllLiveAtOnce(problem) : Problem();
  PoolPlanner planner(stretch ? stretched : problem, request);
  PoolPlacement result = planner.Run();
  result.live_peak_bytes = live_peak.get();
  result.floor_bytes = std::max(result.floor_bytes, result.live_peak_bytes);
  // What holds of the stretched problem proves nothing about the real one.
  if (stretch) result.must_overflow = false;
  if (result.overflows && !result.must_overflow) {
    result.must_overflow = planner.ShortOfRoom(problem, result.live_peak_bytes);
  }
  return result;
}

}  // namespace memplan
