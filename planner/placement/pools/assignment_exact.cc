// Branch and bound over each pool's subsets. Live peaks prune them, and only a
// subset that would win is packed.

#include <algorithm>
#include <utility>

#include "planner/placement/pools/assignment.h"
#include "planner/placement/pools/load.h"
#include "planner/placement/pools/split.h"

namespace memplan {
namespace {

class Enumeration {
 public:
  Enumeration(Packer& packer, const AssignmentProblem& assignment)
      : packer_(packer),
        assignment_(assignment),
        reserved_work_(packer.work_left() - packer.Share(16)) {}

  bool complete() const { return complete_; }

  // The arenas of the pools from `pool` on. `free` descends by worth.
  std::optional<PoolLayout> Solve(size_t pool, const Ids& free,
                                  Worth least_worth) {
    if (pool == assignment_.last()) {
      std::optional<Arenas> arenas = Fit(pool, free);
      if (!arenas) return std::nullopt;
      return PoolLayout{std::move(*arenas)};
    }
    const Load empty(assignment_.problem,
                     Joined(assignment_.bound[pool], free));
    Choice choice{pool, free, empty, empty, least_worth};
    choice.taken_load.AddAll(assignment_.bound[pool]);
    Visit(choice, assignment_.WorthOf(Joined(assignment_.bound[pool], free)));
    return std::move(choice.best);
  }

 private:
  // The first buffers of `free`, divided between a pool and the slower ones.
  struct Choice {
    size_t pool;
    const Ids& free;
    Load taken_load;
    Load left_load;
    Worth least_worth;
    Ids taken;
    Ids left;
    std::optional<PoolLayout> best;
  };

  std::optional<Arenas> Fit(size_t pool, const Ids& free) {
    const Room& room = assignment_.rooms[pool];
    Packed packed = packer_.Probe([&](Packer& probe) {
      return PackUnderCap(probe, Joined(assignment_.bound[pool], free), room,
                          room.capacity_bytes, probe.work_left());
    });
    if (room.Holds(packed.arenas)) return std::move(packed.arenas);
    complete_ &= packed.floor_bytes > *room.capacity_bytes;
    return std::nullopt;
  }

  // `reach` is the pool's worth if it takes every buffer still undecided.
  void Visit(Choice& choice, Worth reach) {
    const std::optional<int64_t> slower =
        assignment_.CapacityFrom(choice.pool + 1);
    if (reach < choice.least_worth ||
        choice.taken_load.peak_bytes() >
            *assignment_.rooms[choice.pool].capacity_bytes ||
        (slower && choice.left_load.peak_bytes() > *slower)) {
      return;
    }
    if (!packer_.Step(reserved_work_)) {
      complete_ = false;
      return;
    }
    const size_t decided = choice.taken.size() + choice.left.size();
    if (decided == choice.free.size()) return Try(choice, reach);
    const uint32_t id = choice.free[decided];
    const auto branch = [&](Ids& ids, Load& load, Worth rest) {
      ids.push_back(id);
      load.Add(id);
      Visit(choice, rest);
      load.Remove(id);
      ids.pop_back();
    };
    branch(choice.taken, choice.taken_load, reach);
    branch(choice.left, choice.left_load, reach - assignment_.WorthOf(id));
  }

  void Try(Choice& choice, Worth worth) {
    std::optional<Arenas> arenas = Fit(choice.pool, choice.taken);
    if (!arenas) return;
    std::optional<PoolLayout> layout = Solve(choice.pool + 1, choice.left, 0);
    if (!layout) return;
    layout->insert(layout->begin(), std::move(*arenas));
    choice.best = std::move(layout);
    choice.least_worth = worth + 1;
  }

  Packer& packer_;
  const AssignmentProblem& assignment_;
  int64_t reserved_work_;
  bool complete_ = true;
};

}  // namespace

ExactAssignment AssignExactly(Packer& packer,
                              const AssignmentProblem& assignment,
                              Worth least_worth) {
  Enumeration enumeration(packer, assignment);
  std::optional<PoolLayout> best = enumeration.Solve(
      0,
      Descending(assignment.free,
                 [&](uint32_t id) { return assignment.WorthOf(id); }),
      least_worth);
  return {std::move(best), enumeration.complete()};
}

}  // namespace memplan
