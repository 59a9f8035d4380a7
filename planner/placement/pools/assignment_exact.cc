// Branch and bound over each tier's subsets. Live peaks prune them, and only a
// subset that would win is packed.

#include <algorithm>
#include <utility>

#include "planner/placement/pools/load.h"
#include "planner/placement/pools/split.h"
#include "planner/placement/pools/tiers.h"

namespace memplan {
namespace {

class Enumeration {
 public:
  Enumeration(Packer& packer, const TierProblem& tiers)
      : packer_(packer),
        tiers_(tiers),
        reserved_work_(packer.work_left() - packer.Share(16)) {}

  bool complete() const { return complete_; }

  // The arenas of the tiers from `tier` on. `free` descends by worth.
  std::optional<TierLayout> Solve(size_t tier, const Ids& free,
                                  Worth least_worth) {
    if (tier == tiers_.last()) {
      std::optional<Arenas> arenas = Fit(tier, free);
      if (!arenas) return std::nullopt;
      return TierLayout{std::move(*arenas)};
    }
    const Load empty(tiers_.problem, Joined(tiers_.bound[tier], free));
    Choice choice{tier, free, empty, empty, least_worth};
    choice.taken_load.AddAll(tiers_.bound[tier]);
    Visit(choice, tiers_.WorthOf(Joined(tiers_.bound[tier], free)));
    return std::move(choice.best);
  }

 private:
  // The first buffers of `free`, divided between a tier and the slower ones.
  struct Choice {
    size_t tier;
    const Ids& free;
    Load taken_load;
    Load left_load;
    Worth least_worth;
    Ids taken;
    Ids left;
    std::optional<TierLayout> best;
  };

  std::optional<Arenas> Fit(size_t tier, const Ids& free) {
    const Room& room = tiers_.rooms[tier];
    Packed packed = packer_.Probe([&](Packer& probe) {
      return PackUnderCap(probe, Joined(tiers_.bound[tier], free), room,
                          room.capacity_bytes, probe.work_left());
    });
    if (room.Holds(packed.arenas)) return std::move(packed.arenas);
    complete_ &= packed.floor_bytes > *room.capacity_bytes;
    return std::nullopt;
  }

  // `reach` is the tier's worth if it takes every buffer still undecided.
  void Visit(Choice& choice, Worth reach) {
    const std::optional<int64_t> slower = tiers_.CapacityFrom(choice.tier + 1);
    if (reach < choice.least_worth ||
        choice.taken_load.peak_bytes() >
            *tiers_.rooms[choice.tier].capacity_bytes ||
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
    branch(choice.left, choice.left_load, reach - tiers_.WorthOf(id));
  }

  void Try(Choice& choice, Worth worth) {
    std::optional<Arenas> arenas = Fit(choice.tier, choice.taken);
    if (!arenas) return;
    std::optional<TierLayout> layout = Solve(choice.tier + 1, choice.left, 0);
    if (!layout) return;
    layout->insert(layout->begin(), std::move(*arenas));
    choice.best = std::move(layout);
    choice.least_worth = worth + 1;
  }

  Packer& packer_;
  const TierProblem& tiers_;
  int64_t reserved_work_;
  bool complete_ = true;
};

}  // namespace

EnumeratedTiers EnumerateTiers(Packer& packer, const TierProblem& tiers,
                               Worth least_worth) {
  Enumeration enumeration(packer, tiers);
  std::optional<TierLayout> best = enumeration.Solve(
      0, Descending(tiers.free, [&](uint32_t id) { return tiers.WorthOf(id); }),
      least_worth);
  return {std::move(best), enumeration.complete()};
}

}  // namespace memplan
