#include "planner/transform/recompute/timeline.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/lifetimes.h"

namespace memplan::recompute {

Timeline::Timeline(const Graph& graph, const EntryPoint& entry,
                   const Recipes& recipes, int64_t alignment)
    : recipes_(&recipes),
      visits_(recipes.recipes.size()),
      blocks_(recipes.stages.size()),
      levels_(recipes.stages.size()),
      spans_(recipes.recipes.size()) {
  AddFirstVisits(entry);
  Settle();
  // Regions and possible aliases have rules of their own, and no choice here
  // changes what those add.
  const std::vector<int64_t> live = LiveBytes(graph, entry, alignment);
  for (uint32_t i = 0; i < size(); ++i) {
    const Stage& stage = recipes.stages[i];
    const int64_t missing = *std::max_element(live.begin() + stage.begin,
                                              live.begin() + stage.end) -
                            Peak(i, i + 1);
    if (missing < 0) {
      blocks_[i].correction = missing;
      MarkStale(i);
    } else {
      levels_.Add({i, i + 1}, missing);
    }
  }
  Settle();
  work_ = 0;
}

void Timeline::AddFirstVisits(const EntryPoint& entry) {
  const auto add = [&](StorageId id, uint32_t stage) {
    const auto& visits = visits_[Index(id)];
    if (!visits.empty() && visits.back().stage == stage) return;
    Put(id, {.stage = stage, .users = 1, .makes = visits.empty()});
  };
  for (const Port& input : entry.inputs) {
    const StorageId id = input.operand.tensor.storage;
    inputs_.push_back(id);
    add(id, 0);
  }
  for (uint32_t i = 0; i < size(); ++i) {
    MarkStale(i);
    for (const StorageId id : recipes_->stages[i].named) add(id, i);
  }
  for (const Tensor* x : KeptByCaller(entry)) add(x->storage, size());
}

int64_t Timeline::Floor() const {
  LiveProfile least = levels_;
  for (uint32_t i = 0; i < visits_.size(); ++i) {
    const Recipe& recipe = recipes_->recipes[i];
    for (size_t k = 1; k < visits_[i].size(); ++k) {
      const uint32_t next = visits_[i][k].stage;
      if (recipe.WorksBefore(next)) {
        least.Add({visits_[i][k - 1].stage + 1, next}, -recipe.bytes);
      }
    }
  }
  return least.Peak({0, size()});
}

Around Timeline::VisitsAround(StorageId id, uint32_t stage) const {
  const auto& visits = visits_[Index(id)];
  const Visit* const from =
      std::ranges::lower_bound(visits, stage, {}, &Visit::stage);
  return {from == visits.begin() ? nullptr : from - 1,
          from == visits.end() ? nullptr : from};
}

std::optional<Around> Timeline::IdleOver(StorageId id, uint32_t stage) const {
  const Around gap = VisitsAround(id, stage);
  if (!gap.held() || gap.from->stage == stage) return std::nullopt;
  return gap;
}

Visit Timeline::VisitAt(StorageId id, uint32_t stage) const {
  const Visit* const from = VisitsAround(id, stage).from;
  return from && from->stage == stage ? *from : Visit{.stage = stage};
}

void Timeline::MarkStale(uint32_t stage) {
  if (stage < size() && !std::exchange(blocks_[stage].stale, true)) {
    stale_.push_back(stage);
  }
}

void Timeline::Put(StorageId id, Visit visit) {
  ++work_;
  auto& visits = visits_[Index(id)];
  const uint32_t stage = visit.stage;
  Visit* const place =
      std::ranges::lower_bound(visits, stage, {}, &Visit::stage);
  const bool existed = place != visits.end() && place->stage == stage;
  const bool exists = visit.users > 0;
  const bool made = existed && place->makes;
  if (existed && exists && made == visit.makes) {
    *place = visit;
    return;
  }

  const int64_t bytes = recipes_->of(id).bytes;
  const Visit* const next = existed ? place + 1 : place;
  const bool held_after = next != visits.end() && !next->makes;
  if (place != visits.begin()) {
    const uint32_t previous = (place - 1)->stage;
    const bool was_held = existed ? !made : held_after;
    const bool is_held = exists ? !visit.makes : held_after;
    if (was_held != is_held) {
      levels_.Add({previous + 1, stage}, is_held ? bytes : -bytes);
      MarkStale(previous);
    }
    // A block counts what it visits by itself.
    if (held_after && existed != exists) {
      levels_.Add({stage, stage + 1}, exists ? -bytes : bytes);
    }
    if (made) {
      auto& remade = blocks_[stage].remade;
      remade.erase(llvm::find(remade, id));
    }
    if (exists && visit.makes) blocks_[stage].remade.push_back(id);
  }
  MarkStale(stage);

  if (!exists) {
    visits.erase(place);
  } else if (existed) {
    *place = visit;
  } else {
    visits.insert(place, visit);
  }
}

void Timeline::PutRevertibly(StorageId id, Visit visit) {
  changes_.push_back({id, VisitAt(id, visit.stage)});
  Put(id, visit);
}

void Timeline::RevertChanges() {
  for (const Change& change : llvm::reverse(changes_)) {
    Put(change.storage, change.was);
  }
  changes_.clear();
  Settle();
}

void Timeline::Remake(StorageId id, uint32_t stage) {
  Visit visit = VisitAt(id, stage);
  assert(visit.users > 0 && !visit.makes);
  assert(recipes_->of(id).WorksBefore(stage));
  visit.makes = true;
  PutRevertibly(id, visit);
  for (const StorageId input : recipes_->of(id).inputs) {
    Visit needed = VisitAt(input, stage);
    ++needed.users;
    PutRevertibly(input, needed);
  }
}

void Timeline::Hold(StorageId id, uint32_t stage) {
  Visit visit = VisitAt(id, stage);
  assert(visit.makes);
  visit.makes = false;
  PutRevertibly(id, visit);
  for (const StorageId input : recipes_->of(id).inputs) {
    Visit needed = VisitAt(input, stage);
    if (needed.users == 1 && needed.makes) {
      const Around later = VisitsAround(input, stage + 1);
      if (later.held() && recipes_->of(input).WorksBefore(later.from->stage)) {
        Remake(input, later.from->stage);
      }
      Hold(input, stage);
      needed.makes = false;
    }
    --needed.users;
    PutRevertibly(input, needed);
  }
}

void Timeline::Settle() {
  for (const uint32_t stage : stale_) {
    Block& block = blocks_[stage];
    block.stale = false;
    block.repeats.clear();
    for (const StorageId id : block.remade) {
      block.repeats.append(recipes_->of(id).stages);
    }
    llvm::sort(block.repeats);
    block.repeats.erase(std::unique(block.repeats.begin(), block.repeats.end()),
                        block.repeats.end());
    double flops = 0;
    for (const uint32_t i : block.repeats) flops += recipes_->stages[i].flops;
    added_flops_ += flops - std::exchange(block.flops, flops);
    const int64_t bytes = MeasureBlock(stage);
    levels_.Add({stage, stage + 1}, bytes - std::exchange(block.bytes, bytes));
  }
  stale_.clear();
}

int64_t Timeline::MeasureBlock(uint32_t stage) {
  const Block& block = blocks_[stage];
  const auto own = static_cast<uint32_t>(block.repeats.size());
  const int64_t stamp = work_ += own + 1;
  const auto stage_at = [&](uint32_t step) -> const Stage& {
    return recipes_->stages[step == own ? stage : block.repeats[step]];
  };

  llvm::SmallVector<StorageId, 16> named;
  const auto name = [&](StorageId id, uint32_t step) {
    Span& span = spans_[Index(id)];
    if (span.block_stamp != stamp) {
      span = {.block_stamp = stamp,
              .first = step,
              .arrives = !VisitAt(id, stage).makes,
              .stays = VisitsAround(id, stage + 1).held()};
      named.push_back(id);
    }
    span.last = step;
  };
  // By step, how many more bytes are live than at the one before.
  llvm::SmallVector<int64_t, 16> rises(own + 2);
  for (uint32_t step = 0; step < own; ++step) {
    for (const StorageId id : stage_at(step).read) name(id, step);
    for (const StorageId id : stage_at(step).written) {
      if (VisitAt(id, stage).makes) {
        name(id, step);
      } else {
        // The step must write it, though only another result was asked for.
        rises[step] += recipes_->of(id).bytes;
        rises[step + 1] -= recipes_->of(id).bytes;
      }
    }
  }
  for (const StorageId id : stage_at(own).named) name(id, own);
  if (stage == 0) {
    for (const StorageId id : inputs_) name(id, own);
  }

  for (const StorageId id : named) {
    const Span& span = spans_[Index(id)];
    rises[span.arrives ? 0 : span.first] += recipes_->of(id).bytes;
    rises[(span.stays ? own : span.last) + 1] -= recipes_->of(id).bytes;
  }
  int64_t live = 0;
  int64_t peak = 0;
  for (uint32_t step = 0; step <= own; ++step) {
    live += rises[step];
    int64_t shared = 0;
    for (const StorageId id : stage_at(step).overwritable) {
      const Span& span = spans_[Index(id)];
      if (span.last == step && !span.stays) shared = recipes_->of(id).bytes;
    }
    peak = std::max(peak, live - shared + (step == own ? block.correction : 0));
  }
  return peak;
}

}  // namespace memplan::recompute
