#include "planner/transform/recompute/drops.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace memplan::recompute {
namespace {

// These keep a search short. The first forces a checkpoint on longer chains.
constexpr size_t kMaxRemade = 128;
constexpr size_t kMaxReaders = 32;

}  // namespace

int DropFinder::IdleReaders(StorageId id) const {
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

void DropFinder::Require(StorageId id, uint32_t stage) {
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

void DropFinder::Include(StorageId id, Drop& drop) {
  drop.remade.push_back(id);
  for (const StorageId input : timeline_.recipes().of(id).inputs) {
    Require(input, drop.stage);
  }
}

// Grows the chain by its largest missing input, and keeps the best length.
std::optional<Drop> DropFinder::Find(StorageId id, uint32_t crowded,
                                     int64_t target, Reuse reuse) {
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
  const llvm::ArrayRef<uint32_t> repeats = timeline_.RepeatsBefore(drop.stage);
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
    const auto next = std::ranges::max_element(missing_, {}, [](Missing input) {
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

}  // namespace memplan::recompute
