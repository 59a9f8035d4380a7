#include "planner/placement/pools/pools.h"

#include <algorithm>
#include <future>
#include <utility>

#include "planner/placement/pools/arena.h"
#include "planner/placement/pools/assignment.h"
#include "planner/placement/pools/split.h"

namespace memplan {
namespace {

// Free buffers. About 20 always finish; up to here, many problems do.
constexpr size_t kMaxToEnumerate = 48;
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
        assignment_{problem, request.uses} {
    for (const std::optional<int64_t> capacity : request.capacities) {
      const bool binds = !capacity || request.cap_bytes < capacity;
      rooms_.push_back({capacity, binds ? request.cap_bytes : std::nullopt});
      if (assignment_.rooms.empty() ||
          assignment_.rooms.back().capacity_bytes) {
        assignment_.rooms.push_back(rooms_.back());
      }
    }
    assignment_.bound.resize(rooms_.size());
    for (uint32_t id = 0; id < problem.buffers.size(); ++id) {
      if (!request.pools.empty() && request.pools[id]) {
        assignment_.bound[*request.pools[id]].push_back(id);
      } else if (problem.buffers[id].pinned_offset || assignment_.last() == 0) {
        assignment_.bound[assignment_.last()].push_back(id);
      } else {
        assignment_.free.push_back(id);
      }
    }
  }

  PoolPlacement Run() {
    // Pools behind the main one hold only what is bound to them.
    for (size_t pool = assignment_.rooms.size(); pool < rooms_.size(); ++pool) {
      behind_.push_back(PackUnderCap(packer_, assignment_.bound[pool],
                                     rooms_[pool], std::nullopt,
                                     packer_.Share(4))
                            .arenas);
    }
    const bool small = assignment_.last() > 0 && !assignment_.free.empty() &&
                       assignment_.free.size() <= kMaxToEnumerate;
    const bool may_retry =
        !assignment_.free.empty() && assignment_.CapacityFrom(0).has_value();
    PoolLayout layout = Fill(FillAim::kWorth, small || may_retry);
    if (may_retry && Overflow(layout) > 0) {
      PoolLayout other = Fill(FillAim::kRelief, small);
      if (Overflow(other) < Overflow(layout)) layout = std::move(other);
    }
    if (small) Enumerate(layout);
    layout.insert(layout.end(), behind_.begin(), behind_.end());
    return Describe(layout);
  }

  // Whether live bytes alone show that the capacities are too small.
  bool ShortOfRoom(const Problem& problem, int64_t live_peak_bytes) const {
    int64_t largest_bytes = 0;
    for (size_t pool = 0; pool < rooms_.size(); ++pool) {
      const std::optional<int64_t> capacity = rooms_[pool].capacity_bytes;
      if (!capacity) continue;
      if (LivePeak(Subproblem(problem, assignment_.bound[pool])) > *capacity) {
        return true;
      }
      largest_bytes = std::max(largest_bytes, *capacity);
    }
    const std::optional<int64_t> total_bytes = assignment_.CapacityFrom(0);
    if (!total_bytes) return false;
    return live_peak_bytes > *total_bytes ||
           std::ranges::any_of(problem.buffers, [&](const Buffer& buffer) {
             return NeededBytes(buffer) > largest_bytes;
           });
  }

 private:
  int64_t Overflow(const PoolLayout& layout) const {
    int64_t bytes = 0;
    for (size_t pool = 0; pool < layout.size(); ++pool) {
      if (rooms_[pool].Holds(layout[pool])) continue;
      bytes += TotalBytes(layout[pool]) - *rooms_[pool].capacity_bytes;
    }
    return bytes;
  }

  // The main pool gets what the others leave of the budget.
  Arenas PackMain(const PoolLayout& faster, Ids ids, int64_t work) {
    std::optional<int64_t> goal = request_.search.budget_bytes;
    for (const PoolLayout* others : {&faster, &std::as_const(behind_)}) {
      for (const Arenas& arenas : *others) {
        if (goal) goal = std::max<int64_t>(*goal - TotalBytes(arenas), 0);
      }
    }
    Packed packed = PackUnderCap(packer_, std::move(ids),
                                 assignment_.rooms.back(), goal, work);
    if (rooms_.size() == 1) floor_bytes_ = packed.floor_bytes;
    return std::move(packed.arenas);
  }

  PoolLayout Fill(FillAim aim, bool leave_work) {
    PoolLayout layout;
    Ids free = assignment_.free;
    for (size_t pool = 0; pool < assignment_.last(); ++pool) {
      layout.push_back(FillPool(packer_, assignment_, pool, free, aim));
      packer_.Tighten(layout.back(), packer_.Share(8));
      free = Without(std::move(free), IdsOf(layout.back()));
    }
    Arenas main =
        PackMain(layout, Joined(assignment_.bound[assignment_.last()], free),
                 packer_.work_left() / (leave_work ? 2 : 1));
    layout.push_back(std::move(main));
    return layout;
  }

  std::vector<Worth> WorthByPool(const PoolLayout& layout) const {
    std::vector<Worth> worths;
    for (const Arenas& arenas : layout) {
      worths.push_back(assignment_.WorthOf(IdsOf(arenas)));
    }
    return worths;
  }

  void Enumerate(PoolLayout& layout) {
    const bool fits = Overflow(layout) == 0;
    const std::vector<Worth> worths = WorthByPool(layout);
    ExactAssignment found =
        AssignExactly(packer_, assignment_, fits ? worths[0] : 0);
    if (!found.best) {
      must_overflow_ = !fits && found.complete;
      return;
    }
    if (fits && WorthByPool(*found.best) <= worths) return;
    layout = std::move(*found.best);
    Arenas probed = std::move(layout.back());
    layout.pop_back();
    for (Arenas& arenas : layout) packer_.Tighten(arenas, packer_.Share(8));
    Arenas main = PackMain(layout, IdsOf(probed), packer_.work_left());
    layout.push_back(TotalBytes(main) <= TotalBytes(probed) ? main : probed);
  }

  PoolPlacement Describe(const PoolLayout& layout) const {
    const size_t count = assignment_.problem.buffers.size();
    PoolPlacement result{.arena_of = std::vector<uint32_t>(count),
                         .offsets = std::vector<int64_t>(count),
                         .floor_bytes = floor_bytes_,
                         .overflows = Overflow(layout) > 0,
                         .end = packer_.end()};
    const std::optional<int64_t> capacity = rooms_[0].capacity_bytes;
    result.must_overflow =
        must_overflow_ || (capacity && floor_bytes_ > *capacity);
    for (uint32_t pool = 0; pool < layout.size(); ++pool) {
      for (const Arena& arena : layout[pool]) {
        for (size_t i = 0; i < arena.ids.size(); ++i) {
          result.arena_of[arena.ids[i]] = result.arenas.size();
          result.offsets[arena.ids[i]] = arena.offsets[i];
        }
        result.arenas.push_back({pool, arena.size_bytes});
        result.total_bytes += arena.size_bytes;
      }
    }
    return result;
  }

  const PoolRequest& request_;
  Packer packer_;
  // Of every pool; `assignment_` ends at the main one.
  std::vector<Room> rooms_;
  AssignmentProblem assignment_;
  PoolLayout behind_;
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
