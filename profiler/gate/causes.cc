#include <algorithm>
#include <limits>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/StringSet.h"
#include "profiler/gate/comparison.h"

namespace memplan {
namespace {

using Change = GrowthCause::Change;

std::string MarkKey(const StepMark& mark) {
  return '\n' + mark.op + '\n' + mark.code;
}

// What two groups must share to be taken for the same, from the most to the
// least. Empty where the group has too little to go by.
constexpr int kLikenesses = 6;
std::string Likeness(const ValueGroup& group, int level) {
  const std::string size = group.shape + ' ' + std::to_string(group.bytes);
  if (group.made.op.empty()) {
    if (level == 0) return group.name;
    if (level == 1) return size;
    return level == 2 && group.duration > 0 ? std::to_string(group.duration)
                                            : "";
  }
  const std::string step = MarkKey(group.made) + '\n';
  const std::string place = group.module + '\n' + group.made.op + '\n';
  const bool has_code = !group.made.code.empty();
  switch (level) {
    case 0:
      return group.module + step + size;
    case 1:  // Resized.
      return group.module + step;
    case 2:  // Its module was renamed.
      return step + size;
    case 3:  // Its line was edited.
      return place + size;
    case 4:
      return has_code ? step : "";
    default:
      return group.module.empty() ? "" : place;
  }
}

// What a group of the new plan was in the baseline.
struct Ancestry {
  // The same in all but its counts.
  const ValueGroup* twin = nullptr;
  // A group that lost members, `moved` of which are now here.
  const ValueGroup* former = nullptr;
  int64_t moved = 0;
  // Members that are accounted for in neither way.
  int64_t surplus = 0;
  std::vector<const LiveValue*> held;
};

class GroupMatcher {
 public:
  GroupMatcher(const RankBaseline& before, const RankBaseline& now, Space space)
      : old_(before.groups),
        new_(now.groups),
        space_(space),
        missing_(old_.size()),
        found_(new_.size()) {
    for (const LiveValue& held : now.held) {
      const ValueGroup& group = new_[held.group];
      if (group.space == space && group.bytes >= before.listed_from_bytes) {
        found_[held.group].held.push_back(&held);
      }
    }
    MatchTwins();
    for (int level = 0; level < kLikenesses; ++level) {
      for (const Clue clue : {Clue::kLastUse, Clue::kAnyUse, Clue::kOrder}) {
        MatchAlike(level, clue);
      }
    }
    MatchLeftovers();
  }

  const std::vector<Ancestry>& found() const { return found_; }

  // Whether it only stands in for a value of the baseline, as the result of
  // another activation function does.
  bool Replaces(const ValueGroup& group) const {
    return !group.made.op.empty() && vacated_.contains(RoleOf(group));
  }

 private:
  // Which of several alike groups to take: one whose last use is the same, one
  // whose last use is still a use, or the next.
  enum class Clue : uint8_t { kLastUse, kAnyUse, kOrder };

  static std::string RoleOf(const ValueGroup& group) {
    return std::to_string(group.bytes) + MarkKey(group.until);
  }

  void MatchTwins() {
    llvm::StringMap<size_t> by_key;
    for (size_t i = 0; i < old_.size(); ++i) {
      if (old_[i].space != space_) continue;
      by_key[old_[i].Key()] = i;
      missing_[i] = old_[i].count;
    }
    for (size_t i = 0; i < new_.size(); ++i) {
      if (new_[i].space != space_) continue;
      found_[i].surplus = new_[i].count;
      const auto twin = by_key.find(new_[i].Key());
      if (twin == by_key.end()) continue;
      found_[i].twin = &old_[twin->second];
      Transfer(twin->second, found_[i]);
    }
    for (size_t i = 0; i < old_.size(); ++i) {
      if (missing_[i] > 0) vacated_.insert(RoleOf(old_[i]));
    }
  }

  int64_t Transfer(size_t from, Ancestry& to) {
    const int64_t count = std::min(missing_[from], to.surplus);
    missing_[from] -= count;
    to.surplus -= count;
    return count;
  }

  std::vector<std::string> Suffixes(size_t group, Clue clue) const {
    if (clue == Clue::kOrder) return {""};
    if (clue == Clue::kLastUse) return {MarkKey(new_[group].until)};
    std::vector<std::string> suffixes;
    for (const LiveValue* held : found_[group].held) {
      for (const LiveValue::Use& use : held->uses) {
        suffixes.push_back(MarkKey(use.mark));
      }
    }
    return suffixes;
  }

  void MatchAlike(int level, Clue clue) {
    // The earliest is at the back.
    llvm::StringMap<std::vector<size_t>> waiting;
    for (size_t i = old_.size(); i-- > 0;) {
      if (missing_[i] == 0) continue;
      const std::string key = Likeness(old_[i], level);
      if (key.empty()) continue;
      waiting[clue == Clue::kOrder ? key : key + MarkKey(old_[i].until)]
          .push_back(i);
    }
    for (size_t i = 0; i < new_.size() && !waiting.empty(); ++i) {
      Ancestry& ancestry = found_[i];
      if (ancestry.surplus == 0) continue;
      const std::string key = Likeness(new_[i], level);
      for (const std::string& suffix : Suffixes(i, clue)) {
        const auto place = waiting.find(key + suffix);
        if (place == waiting.end()) continue;
        std::vector<size_t>& queue = place->second;
        while (!queue.empty() && ancestry.surplus > 0) {
          if (ancestry.former == nullptr) ancestry.former = &old_[queue.back()];
          ancestry.moved += Transfer(queue.back(), ancestry);
          if (missing_[queue.back()] == 0) queue.pop_back();
        }
      }
    }
  }

  // An added layer makes up for the member that a group lost to a change.
  void MatchLeftovers() {
    llvm::StringMap<const ValueGroup*> by_use;
    for (const ValueGroup& group : old_) {
      if (group.made.code.empty() && group.module.empty()) continue;
      by_use[Likeness(group, 0) + MarkKey(group.until)] = &group;
    }
    for (size_t i = 0; i < new_.size(); ++i) {
      Ancestry& ancestry = found_[i];
      if (ancestry.twin != nullptr || ancestry.former != nullptr) continue;
      for (const std::string& suffix : Suffixes(i, Clue::kAnyUse)) {
        const ValueGroup* group = by_use.lookup(Likeness(new_[i], 0) + suffix);
        if (group == nullptr || group->until == new_[i].until) continue;
        ancestry.former = group;
        ancestry.moved = ancestry.surplus;
      }
    }
  }

  const std::vector<ValueGroup>& old_;
  const std::vector<ValueGroup>& new_;
  Space space_;
  // For each old group, the members that have no match yet.
  std::vector<int64_t> missing_;
  std::vector<Ancestry> found_;
  llvm::StringSet<> vacated_;
};

// Whether the value, had it ended where `former` does, would be gone by `peak`.
bool OutlivesFormer(const LiveValue& held, const ValueGroup& former,
                    int64_t peak) {
  if (former.duration > 0) return former.duration <= peak - held.begin;
  if (former.made.op.empty() || former.until.op == kCallerOutput) return false;
  if (former.uses == 0) return held.begin < peak;
  const LiveValue::Use* ended = nullptr;
  for (const LiveValue::Use& use : held.uses) {
    if (use.mark == former.until) ended = &use;
  }
  if (former.uses <= std::ssize(held.uses)) {
    const LiveValue::Use& counted = held.uses[former.uses - 1];
    if (ended == nullptr || counted.mark == former.until) ended = &counted;
  }
  if (ended == nullptr) return false;
  if (ended->time == peak) return former.overwritten;
  return ended->time < peak && (ended != &held.uses.back() || !held.last_use);
}

// Folds the causes that read the same but for a layer's number.
class CauseList {
 public:
  explicit CauseList(const RankBaseline& now) : now_(now) {}

  bool empty() const { return causes_.empty(); }

  void Add(Change change, const LiveValue& held, const ValueGroup* before) {
    const ValueGroup& group = now_.groups[held.group];
    const int64_t bytes =
        group.bytes - (change == Change::kGrew ? before->bytes : 0);
    const bool by_use = change == Change::kLivesLonger;
    const std::string key = llvm::join_items(
        '\n', std::to_string(static_cast<int>(change)),
        group.made.op.empty() ? group.Key() : Likeness(group, 0),
        by_use ? MarkKey(group.until) : "");
    const auto [place, added] = places_.try_emplace(key, causes_.size());
    if (added) {
      causes_.push_back(
          {change, 0, 0, held.name, held.producer, held.last_use, group});
      if (before != nullptr) causes_.back().before = *before;
    }
    causes_[place->second].added_bytes += bytes;
    ++causes_[place->second].count;
  }

  std::vector<GrowthCause> Ranked() && {
    std::ranges::stable_sort(causes_, {}, [](const GrowthCause& cause) {
      return std::pair(-cause.added_bytes, cause.change);
    });
    return std::move(causes_);
  }

 private:
  const RankBaseline& now_;
  std::vector<GrowthCause> causes_;
  llvm::StringMap<size_t> places_;
};

void AddChanges(const GroupMatcher& matcher, const RankBaseline& now,
                size_t index, CauseList& causes) {
  const ValueGroup& group = now.groups[index];
  const auto& [twin, former, moved, surplus, held] = matcher.found()[index];
  int64_t suspects = moved;
  std::vector<const LiveValue*> others;
  for (const LiveValue* value : held) {
    if (suspects > 0 && OutlivesFormer(*value, *former, now.peak_time)) {
      causes.Add(Change::kLivesLonger, *value, former);
      --suspects;
    } else if (suspects > 0 && group.bytes > former->bytes) {
      causes.Add(Change::kGrew, *value, former);
      --suspects;
    } else {
      others.push_back(value);
    }
  }
  if (twin == nullptr && former == nullptr && matcher.Replaces(group)) return;
  // More are live together than the baseline ever had.
  const int64_t known = suspects + (twin != nullptr ? twin->at_once : 0);
  for (int64_t i = known; i < std::ssize(others); ++i) {
    causes.Add(surplus > 0 ? Change::kAppeared : Change::kLivesLonger,
               *others[i], nullptr);
  }
}

// Tells whether a step now comes on the other side of the peak's step, going by
// the order of the groups that they make.
class OrderChanges {
 public:
  OrderChanges(const RankBaseline& before, const RankBaseline& now)
      : old_(PlacesOf(before)), new_(PlacesOf(now)) {
    if (now.peak_step) {
      peak_ = MarkKey({now.peak_step->op, now.peak_step->code});
    }
  }

  bool Crossed(const StepMark& mark) const {
    const std::string key = MarkKey(mark);
    return old_.count(key) > 0 && old_.count(peak_) > 0 &&
           (old_.lookup(key) < old_.lookup(peak_)) !=
               (new_.lookup(key) < new_.lookup(peak_));
  }

 private:
  static llvm::StringMap<size_t> PlacesOf(const RankBaseline& rank) {
    llvm::StringMap<size_t> places;
    for (const ValueGroup& group : rank.groups) {
      places.try_emplace(MarkKey(group.made), places.size());
    }
    return places;
  }

  llvm::StringMap<size_t> old_;
  llvm::StringMap<size_t> new_;
  std::string peak_;
};

// Weaker signs: a value waits over the peak, and its last use is another one,
// or that or its producer has moved.
void AddWaitingValues(const GroupMatcher& matcher, const RankBaseline& before,
                      const RankBaseline& now, CauseList& causes) {
  const OrderChanges order(before, now);
  for (size_t i = 0; i < now.groups.size(); ++i) {
    const ValueGroup& group = now.groups[i];
    const Ancestry& ancestry = matcher.found()[i];
    for (const LiveValue* held : ancestry.held) {
      if (held->begin == now.peak_time && held->producer) continue;
      if (held->last_use && held->last_use->step == now.peak_time) continue;
      if (ancestry.former != nullptr && ancestry.former->until != group.until) {
        causes.Add(Change::kLivesLonger, *held, ancestry.former);
      } else if (order.Crossed(group.until) || order.Crossed(group.made)) {
        causes.Add(Change::kLivesLonger, *held, nullptr);
      }
    }
  }
}

// A budget's rewrites level the peak, so that its first step says little.
std::vector<GrowthCause> FindChangesAnywhere(const RankBaseline& before,
                                             const RankBaseline& now) {
  const RankBaseline whole{.groups = now.groups,
                           .peak_time = std::numeric_limits<int64_t>::max(),
                           .held = now.samples};
  const GroupMatcher matcher(before, whole, Space::kArena);
  CauseList causes(whole);
  for (size_t i = 0; i < whole.groups.size(); ++i) {
    AddChanges(matcher, whole, i, causes);
  }
  return causes.empty() ? ListHeldValues(now) : std::move(causes).Ranked();
}

}  // namespace

std::vector<GrowthCause> FindGrowthCauses(const RankBaseline& before,
                                          const RankBaseline& now,
                                          Space space) {
  const GroupMatcher matcher(before, now, space);
  CauseList causes(now);
  for (size_t i = 0; i < now.groups.size(); ++i) {
    AddChanges(matcher, now, i, causes);
  }
  if (space != Space::kArena || !causes.empty()) {
    return std::move(causes).Ranked();
  }
  if (!now.samples.empty()) return FindChangesAnywhere(before, now);
  AddWaitingValues(matcher, before, now, causes);
  return causes.empty() ? ListHeldValues(now) : std::move(causes).Ranked();
}

std::vector<GrowthCause> ListHeldValues(const RankBaseline& now) {
  CauseList causes(now);
  for (const LiveValue& held : now.held) {
    if (now.groups[held.group].space == Space::kArena) {
      causes.Add(Change::kHeld, held, nullptr);
    }
  }
  return std::move(causes).Ranked();
}

}  // namespace memplan
