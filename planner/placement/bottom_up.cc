#include "planner/placement/bottom_up.h"

#include <algorithm>
#include <utility>

#include "planner/placement/priority.h"

namespace memplan {
namespace {

// Above any offset, and still safe to add a size to.
constexpr int64_t kNowhere = int64_t{1} << 62;
// A section's weight at first, and what a failure there adds.
constexpr int64_t kWeight = 16;

}  // namespace

BottomUpSearch::BottomUpSearch(const Contacts& contacts, PruningRules rules)
    : contacts_(contacts),
      rules_(rules),
      status_(contacts.items.size()),
      rest_(contacts.items.size()),
      least_(contacts.items.size()),
      waiting_bytes_(contacts.sections.size()),
      witness_(contacts.sections.size()),
      candidates_(contacts.sections.size() + 1),
      blamed_(contacts.items.size()),
      section_weights_(contacts.sections.size(), kWeight),
      urgency_(contacts.items.size()),
      left_over_(contacts.items.size()) {}

void BottomUpSearch::Start(int64_t capacity_bytes,
                           std::vector<int64_t> priorities) {
  capacity_bytes_ = capacity_bytes;
  priorities_ = std::move(priorities);
  least_excess_ = kNowhere;
  int64_t pinned_top = 0;
  for (size_t id = 0; id < status_.size(); ++id) {
    const Contacts::Item& item = contacts_.items[id];
    status_[id] = item.pinned ? Status::kPlaced : Status::kFree;
    rest_[id] = item.lowest;
    if (item.pinned) {
      pinned_top = std::max(pinned_top, item.lowest + item.size_bytes);
    }
    urgency_[id] = urgency_[id] * 4 / 5 + std::exchange(left_over_[id], 0) *
                                              kDoubling / (failures_ + 1);
    priorities_[id] += urgency_[id];
  }
  for (size_t s = 0; s < witness_.size(); ++s) {
    const Contacts::Section& section = contacts_.sections[s];
    waiting_bytes_[s] = section.bytes;
    if (!section.members.empty()) witness_[s] = section.members[0];
    section_weights_[s] = kWeight + (section_weights_[s] - kWeight) * 3 / 4;
  }
  if (pinned_top > capacity_bytes) least_excess_ = pinned_top;
  failures_ = choices_ = 0;
  groups_ = {{}, {0, static_cast<uint32_t>(status_.size()), 0}};
  group_ = 1;
  path_.clear();
  trail_.clear();
  reasons_.clear();
  work_ += 16 * std::ssize(status_);
}

Answer BottomUpSearch::Continue(int64_t work_limit, int64_t choices) {
  if (choices_ == 0 && least_excess_ != kNowhere) return Answer::kImpossible;
  while (group_ != 0) {
    if (work_ >= work_limit || choices_ >= choices) return Answer::kOpen;
    if (!Step() && !Backtrack()) return Answer::kImpossible;
  }
  return Answer::kFits;
}

// False on a failure, with its culprits blamed.
bool BottomUpSearch::Step() {
  if (Split()) return true;
  if (!BoundPostponed() || !CheckTops() || !CheckSections()) return false;
  const uint32_t id = Choose();
  path_.push_back({id, group_, groups_.size(), trail_.size(), reasons_.size()});
  Place(id);
  ++choices_;
  return true;
}

// Surveys the current group. True if it was empty or has fallen apart, and
// another is now current.
bool BottomUpSearch::Split() {
  const auto [first, last, next] = groups_[group_];
  members_.clear();
  postponed_.clear();
  level_ = kNowhere;
  span_ = {};
  const size_t known = groups_.size();
  for (uint32_t id = first; id < last; ++id) {
    if (status_[id] == Status::kPlaced) continue;
    const Contacts::Item& item = contacts_.items[id];
    if (members_.empty()) {
      span_.begin = item.live.begin;
    } else if (item.live.begin >= span_.end && rules_.splitting) {
      const uint32_t from =
          groups_.size() > known ? groups_.back().last : members_[0];
      groups_.push_back({from, id});
    }
    span_.end = std::max(span_.end, item.reach);
    members_.push_back(id);
    least_[id] = rest_[id];
    if (status_[id] == Status::kPostponed) {
      postponed_.push_back(id);
    } else {
      level_ = std::min(level_, rest_[id]);
    }
  }
  work_ += 40 + (last - first) + 5 * std::ssize(members_);
  if (members_.empty()) group_ = next;
  if (groups_.size() == known) return members_.empty();

  // The group that has failed most is searched first.
  groups_.push_back({groups_.back().last, members_.back() + 1});
  std::vector<std::pair<int64_t, uint32_t>> order;
  for (auto g = static_cast<uint32_t>(known); g < groups_.size(); ++g) {
    int64_t weight = 0;
    for (uint32_t id = groups_[g].first; id < groups_[g].last; ++id) {
      weight =
          std::max(weight, section_weights_[contacts_.items[id].live.begin]);
    }
    order.emplace_back(weight, g);
  }
  std::ranges::sort(order);
  group_ = next;
  for (const auto& [weight, g] : order)
    groups_[g].next = std::exchange(group_, g);
  return true;
}

// A postponed buffer lies on a chain of supports that ends in a free one.
bool BottomUpSearch::BoundPostponed() {
  if (rules_.supports || level_ == kNowhere) {
    for (const uint32_t id : postponed_) least_[id] = kNowhere;
  }
  for (bool fell = rules_.supports; std::exchange(fell, false);) {
    for (const uint32_t id : postponed_) {
      int64_t top = kNowhere;
      for (const Contacts::Neighbour& support : Supports(id)) {
        if (status_[support.id] == Status::kPlaced) continue;
        top = std::min(top, least_[support.id] + support.clearance);
      }
      work_ += 4 + std::ssize(Supports(id));
      if (top == kNowhere) continue;
      top = contacts_.items[id].Fit(std::max(top, rest_[id]));
      fell |= top < least_[id] && postponed_.size() > 1;
      least_[id] = top;
    }
  }
  for (const uint32_t id : postponed_) {
    if (least_[id] < kNowhere) continue;
    ClearBlame();
    BlameWithSupports(id);
    return false;
  }
  return true;
}

bool BottomUpSearch::CheckTops() {
  for (const uint32_t id : members_) {
    const int64_t top = least_[id] + contacts_.items[id].size_bytes;
    if (top <= capacity_bytes_) continue;
    least_excess_ = std::min(least_excess_, top);
    ClearBlame();
    BlameWithSupports(id);
    ++left_over_[id];
    ++failures_;
    return false;
  }
  return true;
}

// How high a section becomes at least, if what waits there starts at `from`.
int64_t BottomUpSearch::SectionTop(int64_t section, int64_t from) const {
  const Contacts::Section& facts = contacts_.sections[section];
  int64_t top = from + waiting_bytes_[section] - facts.padding;
  for (const auto& [low, high] : facts.pins) {
    top += std::max<int64_t>(0, high - std::max(low, from));
  }
  return top;
}

bool BottomUpSearch::CheckSections() {
  if (!rules_.section_floors) return true;
  work_ += 2 * (span_.end - span_.begin);
  for (int64_t s = span_.begin; s < span_.end; ++s) {
    if (waiting_bytes_[s] == 0) continue;
    const Contacts::Section& section = contacts_.sections[s];
    uint32_t& lowest = witness_[s];
    work_ += std::ssize(section.pins);
    if (status_[lowest] != Status::kPlaced &&
        SectionTop(s, least_[lowest]) <= capacity_bytes_) {
      continue;
    }
    int64_t from = kNowhere;
    for (const uint32_t id : section.members) {
      if (status_[id] == Status::kPlaced || least_[id] >= from) continue;
      from = least_[id];
      lowest = id;
    }
    work_ += 2 * std::ssize(section.members);
    if (SectionTop(s, from) <= capacity_bytes_) continue;

    ClearBlame();
    for (const uint32_t id : section.members) {
      if (status_[id] == Status::kPlaced) continue;
      ++left_over_[id];
      if (SectionTop(s, rest_[id]) > capacity_bytes_) {
        from = std::min(from, rest_[id]);
        Blame(id);
      } else {
        BlameWithSupports(id);
      }
    }
    least_excess_ = std::min(least_excess_, SectionTop(s, from));
    section_weights_[s] += kWeight;
    ++failures_;
    return false;
  }
  return true;
}

// Of the buffers that rest lowest, the best in the section that has the fewest
// ways to go on for its weight.
uint32_t BottomUpSearch::Choose() {
  std::erase_if(members_, [&](uint32_t id) {
    return status_[id] != Status::kFree || rest_[id] != level_;
  });
  const int64_t begin = contacts_.items[members_[0]].live.begin;
  int64_t end = 0;
  for (const uint32_t id : members_) {
    const Lifetime live = contacts_.items[id].live;
    ++candidates_[live.begin];
    --candidates_[live.end];
    end = std::max(end, live.end);
  }
  int64_t best = -1;
  int64_t best_ways = 0;
  for (int64_t s = begin, count = 0; s <= end; ++s) {
    count += std::exchange(candidates_[s], 0);
    if (count == 0) continue;
    // Leaving the level empty is a way too, if the section can spare it.
    const int64_t ways = count + (level_ + waiting_bytes_[s] < capacity_bytes_);
    if (best < 0 ||
        ways * section_weights_[best] < best_ways * section_weights_[s]) {
      best = s;
      best_ways = ways;
    }
  }
  work_ += end - begin + 2 * std::ssize(members_);
  std::erase_if(members_, [&](uint32_t id) {
    return !contacts_.items[id].live.Overlaps({best, best + 1});
  });
  return *std::ranges::max_element(
      members_, {}, [&](uint32_t id) { return priorities_[id]; });
}

void BottomUpSearch::Place(uint32_t id) {
  trail_.push_back({id, Status::kFree, rest_[id]});
  status_[id] = Status::kPlaced;
  Charge(id, -1);
  for (const auto& [other, encloses, clearance] : contacts_.items[id].above) {
    if (status_[other] == Status::kPlaced) continue;
    const bool carried =
        status_[other] == Status::kPostponed && !(encloses && rules_.nesting);
    const int64_t top = rest_[id] + clearance;
    if (top <= rest_[other] && !carried) continue;
    trail_.push_back({other, status_[other], rest_[other]});
    if (carried) status_[other] = Status::kFree;
    if (top > rest_[other]) rest_[other] = contacts_.items[other].Fit(top);
    work_ += 4 + std::ssize(contacts_.items[other].forbidden);
  }
  work_ += std::ssize(contacts_.items[id].above);
}

void BottomUpSearch::Charge(uint32_t id, int64_t sign) {
  for (const auto& [sections, bytes] : contacts_.items[id].footprints) {
    for (int64_t s = sections.begin; s < sections.end; ++s) {
      waiting_bytes_[s] += sign * bytes;
    }
    work_ += (sections.end - sections.begin) / 2;
  }
}

void BottomUpSearch::Undo(size_t trail) {
  for (; trail_.size() > trail; trail_.pop_back()) {
    const auto& [id, status, rest] = trail_.back();
    if (status_[id] == Status::kPlaced) Charge(id, 1);
    status_[id] = status;
    rest_[id] = rest;
  }
}

// Undoes choices until one has another branch that could help. False if none.
bool BottomUpSearch::Backtrack() {
  for (; !path_.empty(); path_.pop_back()) {
    const Choice& choice = path_.back();
    const bool placed = status_[choice.id] == Status::kPlaced;
    const bool guilty =
        !rules_.backjumping ||
        std::any_of(trail_.begin() + static_cast<ptrdiff_t>(choice.trail),
                    trail_.end(), [&](const Change& change) {
                      return blamed_[change.id] != Blamed::kNo;
                    });
    Undo(choice.trail);
    if (guilty && placed) {
      Postpone(choice);
      return true;
    }
    if (guilty) {
      for (size_t i = choice.reasons; i < reasons_.size(); ++i) {
        Blame(reasons_[i]);
      }
    }
    work_ += 8 + static_cast<int64_t>(reasons_.size() - choice.reasons);
    reasons_.resize(choice.reasons);
  }
  return false;
}

void BottomUpSearch::Postpone(const Choice& choice) {
  // Supports that were placed at the failure may be waiting again.
  for (const uint32_t id : culprits_) blamed_[id] = Blamed::kYes;
  // That an enclosed culprit could trade places with this buffer needs it to
  // be no lower, which for a postponed one follows from its supports.
  const Contacts::Item& item = contacts_.items[choice.id];
  for (const auto& enclosed : std::span(item.below).subspan(item.supports)) {
    if (blamed_[enclosed.id] != Blamed::kNo) BlameWithSupports(enclosed.id);
  }
  reasons_.insert(reasons_.end(), culprits_.begin(), culprits_.end());
  work_ += std::ssize(item.below) + 2 * std::ssize(culprits_);
  trail_.push_back({choice.id, Status::kFree, rest_[choice.id]});
  status_[choice.id] = Status::kPostponed;
  group_ = choice.group;
  groups_.resize(choice.groups);
}

std::span<const Contacts::Neighbour> BottomUpSearch::Supports(
    uint32_t id) const {
  const Contacts::Item& item = contacts_.items[id];
  return {item.below.data(),
          rules_.nesting ? item.supports : item.below.size()};
}

void BottomUpSearch::Blame(uint32_t id) {
  if (blamed_[id] != Blamed::kNo) return;
  blamed_[id] = Blamed::kYes;
  culprits_.push_back(id);
}

void BottomUpSearch::BlameWithSupports(uint32_t id) {
  for (unexplained_ = {id}; !unexplained_.empty();) {
    const uint32_t next = unexplained_.back();
    unexplained_.pop_back();
    Blame(next);
    if (status_[next] != Status::kPostponed ||
        std::exchange(blamed_[next], Blamed::kWithSupports) != Blamed::kYes) {
      continue;
    }
    for (const Contacts::Neighbour& support : Supports(next)) {
      if (status_[support.id] != Status::kPlaced) {
        unexplained_.push_back(support.id);
      }
    }
    work_ += 2 * std::ssize(Supports(next));
  }
}

void BottomUpSearch::ClearBlame() {
  for (const uint32_t id : culprits_) blamed_[id] = Blamed::kNo;
  culprits_.clear();
}

}  // namespace memplan
