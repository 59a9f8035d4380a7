#include "planner/transform/recompute/sweep.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

namespace memplan::recompute {
namespace {

// These keep a search short. The first forces a checkpoint on longer chains.
constexpr size_t kMaxRemade = 128;
constexpr size_t kMaxReaders = 32;

enum class Reuse : uint8_t {
  // Inputs that exist or are made after the stage are held for the drop's sake.
  kFreely,
  // There is no room for that, so each input that is not there counts in full.
  kSparingly,
};

struct Drop {
  // The storage's next visit, before which it is made.
  uint32_t stage = 0;
  // The storage, then the inputs made along with it, each after a reader.
  llvm::SmallVector<StorageId, 8> remade;
  // Those of them that were made later, and are now held until then.
  llvm::SmallVector<StorageId, 4> advanced;
  // For each byte of excess that it removes.
  double price = 0;
};

// Finds the best way to stop holding one storage over one stage.
class DropFinder {
 public:
  // Borrows the timeline, and follows its changes.
  explicit DropFinder(const Timeline& timeline)
      : timeline_(timeline), is_missed_(timeline.recipes().recipes.size()) {}

  // Grows the chain by its largest missing input, and keeps the best length.
  // Nothing if the storage is not idle over `crowded`, cannot be made again, or
  // needs as many bytes held for that. Bytes below `target` are worth nothing.
  std::optional<Drop> Find(StorageId id, uint32_t crowded, int64_t target,
                           Reuse reuse) {
    crowded_ = crowded;
    reuse_ = reuse;
    missing_.clear();
    for (const StorageId input : missed_) is_missed_[Index(input)] = false;
    missed_.clear();
    const Recipes& recipes = timeline_.recipes();
    const std::optional<Around> gap = timeline_.IdleOver(id, crowded);
    if (!gap || !recipes.of(id).WorksBefore(gap->from->stage))
      return std::nullopt;
    const int64_t bytes = recipes.of(id).bytes;
    const auto useful = static_cast<double>(std::min(
        bytes, timeline_.Peak(gap->before->stage + 1, crowded + 1) - target));
    if (useful <= 0) return std::nullopt;

    Drop drop{.stage = gap->from->stage,
              .price = std::numeric_limits<double>::infinity()};
    const llvm::ArrayRef<uint32_t> repeats =
        timeline_.RepeatsBefore(drop.stage);
    double price = 0;
    const auto pay_for = [&](StorageId made) {
      for (const uint32_t stage : recipes.of(made).stages) {
        if (!std::ranges::binary_search(repeats, stage)) {
          price += recipes.stages[stage].price;
        }
      }
    };
    size_t best_remade = 0;
    size_t best_advanced = 0;
    pay_for(id);
    Include(id, drop);
    while (price / useful < drop.price &&
           drop.remade.size() + repeats.size() <= kMaxRemade) {
      int64_t held = 0;
      double share = 0;
      for (const Missing& input : missing_) {
        held += input.bytes;
        share += input.share;
      }
      const double gain = std::min(useful, static_cast<double>(bytes) - share);
      if (held <= bytes && gain > 0 && price / gain <= drop.price) {
        drop.price = price / gain;
        best_remade = drop.remade.size();
        best_advanced = drop.advanced.size();
      }
      const auto next =
          std::ranges::max_element(missing_, {}, [](Missing input) {
            return std::tuple(input.can_make, input.made_later, input.bytes,
                              input.id);
          });
      if (next == missing_.end() || !next->can_make) break;
      const Missing input = *next;
      missing_.erase(next);
      if (input.made_later) {
        drop.advanced.push_back(input.id);
      } else {
        pay_for(input.id);
      }
      Include(input.id, drop);
    }
    if (best_remade == 0) return std::nullopt;
    drop.remade.resize(best_remade);
    drop.advanced.resize(best_advanced);
    return drop;
  }

  // The inputs that the last search missed. Its answer holds until the visits
  // of one of them change, or `crowded` passes one.
  llvm::ArrayRef<StorageId> missed() const { return missed_; }

 private:
  // An input that must be held longer, unless it is made too.
  struct Missing {
    StorageId id{};
    int64_t bytes = 0;
    // Its part of them, if the other readers of the input are dropped as well.
    double share = 0;
    bool made_later = false;
    bool can_make = false;
  };

  void Include(StorageId id, Drop& drop) {
    drop.remade.push_back(id);
    for (const StorageId input : timeline_.recipes().of(id).inputs) {
      Require(input, drop.stage);
    }
  }

  void Require(StorageId id, uint32_t stage) {
    const Around around = timeline_.VisitsAround(id, stage);
    if (around.held() || (around.from && around.from->stage == stage) ||
        is_missed_[Index(id)]) {
      return;
    }
    missed_.push_back(id);
    is_missed_[Index(id)] = true;
    const bool freely = reuse_ == Reuse::kFreely;
    if (freely && around.before->stage >= crowded_) return;
    const Recipe& recipe = timeline_.recipes().of(id);
    const bool can_make = recipe.WorksBefore(stage);
    const bool made_later = freely && can_make && around.from;
    missing_.push_back(
        {.id = id,
         .bytes = recipe.bytes,
         .share = static_cast<double>(recipe.bytes) /
                  (freely && !made_later ? std::max(IdleReaders(id), 1) : 1),
         .made_later = made_later,
         .can_make = can_make});
  }

  int IdleReaders(StorageId id) const {
    const Recipes& recipes = timeline_.recipes();
    int count = 0;
    for (const StorageId reader :
         llvm::ArrayRef<StorageId>(recipes.of(id).readers)
             .take_front(kMaxReaders)) {
      const std::optional<Around> gap = timeline_.IdleOver(reader, crowded_);
      if (gap && recipes.of(reader).WorksBefore(gap->from->stage)) ++count;
    }
    return count;
  }

  const Timeline& timeline_;
  uint32_t crowded_ = 0;
  Reuse reuse_ = Reuse::kFreely;
  std::vector<Missing> missing_;
  std::vector<StorageId> missed_;
  // By storage.
  std::vector<bool> is_missed_;
};

// Leaves the timeline settled, with its changes neither kept nor reverted.
void ApplyDrop(const Drop& drop, Timeline& timeline) {
  for (const StorageId id : drop.remade) timeline.Remake(id, drop.stage);
  // Inputs first, or they would be put off when their readers no longer need
  // them, and so be made twice.
  llvm::SmallVector<StorageId, 4> advanced = drop.advanced;
  std::ranges::sort(advanced, {}, [&](StorageId id) {
    return std::pair(timeline.recipes().of(id).stages.back(), id);
  });
  for (const StorageId id : advanced) {
    const Visit* const later = timeline.VisitsAround(id, drop.stage + 1).from;
    if (later && later->makes) timeline.Hold(id, later->stage);
  }
  timeline.Settle();
}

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
