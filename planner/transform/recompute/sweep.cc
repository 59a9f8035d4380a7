#include "planner/transform/recompute/sweep.h"

#include <algorithm>
#include <queue>
#include <tuple>
#include <utility>

#include "planner/transform/recompute/drops.h"

namespace memplan::recompute {
namespace {

// Goes from the last stage to the first, and at each takes the cheapest drops
// that keep all later stages within the target. What is held over a late stage
// of a backward pass is held over the earlier ones too, so the stages with the
// fewest choices choose first and the others gain by it.
class Sweep {
 public:
  Sweep(Timeline& timeline, int64_t target, double max_flops, int64_t max_work)
      : timeline_(timeline),
        finder_(timeline),
        target_(target),
        max_flops_(max_flops),
        max_work_(max_work),
        states_(timeline.recipes().recipes.size()) {}

  int64_t Run() {
    // Nothing that can be dropped is held past the last stage.
    for (stage_ = timeline_.size(); stage_-- > 0;) {
      const auto& named = timeline_.recipes().stages[stage_].named;
      for (const StorageId id : named) WakeWatchers(id);
      while (Level() > target_) {
        if (timeline_.work() + searched_ > max_work_ || !TryCheapest()) {
          return Level();
        }
      }
      for (const StorageId id : named) Wake(id);
    }
    return target_;
  }

 private:
  struct Offer {
    double price = 0;
    uint32_t stage = 0;
    StorageId id{};
    Reuse reuse = Reuse::kFreely;
    uint32_t edition = 0;
    uint32_t refusals = 0;
    // How many drops had been taken at the last refusal.
    int64_t refused_at = 0;

    // The top of a heap is the cheapest, and of those the longest idle.
    bool operator<(const Offer& other) const {
      return std::tie(other.price, stage, other.id, other.reuse) <
             std::tie(price, other.stage, id, reuse);
    }
  };

  struct State {
    // Offers of an earlier one are void.
    uint32_t edition = 0;
    bool awake = false;
    // The storages whose offers depend on the visits of this one.
    llvm::SmallVector<StorageId, 2> watchers;
  };

  int64_t Level() const { return timeline_.Peak(stage_, stage_ + 1); }

  void Wake(StorageId id) {
    if (!std::exchange(states_[Index(id)].awake, true)) awake_.push_back(id);
  }

  void WakeWatchers(StorageId id) {
    for (const StorageId watcher : states_[Index(id)].watchers) Wake(watcher);
    states_[Index(id)].watchers.clear();
  }

  std::optional<Drop> Search(StorageId id, Reuse reuse) {
    std::optional<Drop> drop = finder_.Find(id, stage_, target_, reuse);
    searched_ += 1 + std::ssize(finder_.missed());
    return drop;
  }

  void MakeOffer(StorageId id, Reuse reuse) {
    if (const std::optional<Drop> drop = Search(id, reuse)) {
      offers_.push(
          {drop->price, drop->stage, id, reuse, states_[Index(id)].edition});
    }
    for (const StorageId input : finder_.missed()) {
      states_[Index(input)].watchers.push_back(id);
    }
  }

  // A drop that found no room may find some after others were taken. Unless
  // nothing else is left, it waits twice as long after each refusal.
  void RenewRefused(bool all) {
    searched_ += std::ssize(refused_) / 16;
    std::erase_if(refused_, [&](const Offer& offer) {
      if (offer.edition != states_[Index(offer.id)].edition) return true;
      const int64_t wait =
          all ? 1 : int64_t{1} << std::min(offer.refusals - 1, 30U);
      if (taken_ - offer.refused_at < wait) return false;
      offers_.push(offer);
      return true;
    });
  }

  // False if there was no offer left to try.
  bool TryCheapest() {
    for (const StorageId id : awake_) {
      State& state = states_[Index(id)];
      state.awake = false;
      ++state.edition;
      MakeOffer(id, Reuse::kFreely);
    }
    awake_.clear();
    if (offers_.empty()) RenewRefused(/*all=*/true);
    if (offers_.empty()) return false;
    Offer offer = offers_.top();
    offers_.pop();
    if (offer.edition != states_[Index(offer.id)].edition) return true;
    const std::optional<Drop> drop = Search(offer.id, offer.reuse);
    if (!drop) return true;
    if (drop->price > offer.price) {
      offer.price = drop->price;
      offers_.push(offer);
    } else if (!Take(*drop)) {
      if (offer.refusals++ == 0 && offer.reuse == Reuse::kFreely) {
        MakeOffer(offer.id, Reuse::kSparingly);
      }
      offer.refused_at = taken_;
      refused_.push_back(offer);
    }
    return true;
  }

  bool Take(const Drop& drop) {
    const int64_t before = Level();
    ApplyDrop(drop, timeline_);
    if (Level() > before || timeline_.added_flops() > max_flops_ ||
        timeline_.Peak(stage_ + 1, timeline_.size()) > target_) {
      timeline_.RevertChanges();
      return false;
    }
    for (const Timeline::Change& change : timeline_.changes()) {
      Wake(change.storage);
      WakeWatchers(change.storage);
    }
    timeline_.KeepChanges();
    ++taken_;
    RenewRefused(/*all=*/false);
    return true;
  }

  Timeline& timeline_;
  DropFinder finder_;
  const int64_t target_;
  const double max_flops_;
  const int64_t max_work_;
  uint32_t stage_ = 0;
  int64_t taken_ = 0;
  int64_t searched_ = 0;
  // By storage.
  std::vector<State> states_;
  // Those that need a new offer.
  std::vector<StorageId> awake_;
  std::priority_queue<Offer> offers_;
  std::vector<Offer> refused_;
};

// One pass, the dearest for its size first. Returns whether any went.
bool HoldDearest(Timeline& timeline, int64_t target) {
  const Recipes& recipes = timeline.recipes();
  std::vector<std::tuple<double, uint32_t, StorageId>> remade;
  for (uint32_t stage = 0; stage < timeline.size(); ++stage) {
    for (const StorageId id : timeline.RemadeBefore(stage)) {
      double price = 0;
      for (const uint32_t i : recipes.of(id).stages) {
        price += recipes.stages[i].price;
      }
      remade.emplace_back(
          -price / static_cast<double>(recipes.of(id).bytes + 1), stage, id);
    }
  }
  std::ranges::sort(remade);
  bool any = false;
  for (const auto& [price, stage, id] : remade) {
    const Visit* const visit = timeline.VisitsAround(id, stage).from;
    if (!visit || visit->stage != stage || !visit->makes) continue;
    const double flops = timeline.added_flops();
    timeline.Hold(id, stage);
    timeline.Settle();
    if (timeline.Peak() <= target && timeline.added_flops() <= flops) {
      timeline.KeepChanges();
      any = true;
    } else {
      timeline.RevertChanges();
    }
  }
  return any;
}

}  // namespace

int64_t Relieve(Timeline& timeline, int64_t target, double max_flops,
                int64_t max_work) {
  return Sweep(timeline, target, max_flops, max_work).Run();
}

void HoldWhatFits(Timeline& timeline, int64_t target) {
  // Holding one storage can free the inputs that it was made from.
  constexpr int kMaxPasses = 4;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    if (!HoldDearest(timeline, target)) break;
  }
}

}  // namespace memplan::recompute
