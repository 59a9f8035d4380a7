// The complete search: does a part fit a capacity?
//
// If it does, it does with every buffer as low as it can fall. So the search
// takes a buffer that can rest lowest, and either places it there, or postpones
// it: then some other buffer must come to lie beneath it first.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/contacts.h"
#include "planner/placement/problem.h"

namespace memplan {

// Each only saves work: the answer is the same without it.
struct PruningRules {
  // What waits in a section must fit above the lowest place left there.
  bool section_floors = true;
  // A postponed buffer lies above the lowest top that could carry it.
  bool supports = true;
  // Buffers within a postponed one's lifetime do not count as carrying it.
  bool nesting = true;
  // Stretches of time that no waiting buffer joins are searched one by one.
  bool splitting = true;
  // A failure undoes the last choice that caused it, and all since.
  bool backjumping = true;
};

class BottomUpSearch {
 public:
  // Borrows `contacts`.
  explicit BottomUpSearch(const Contacts& contacts, PruningRules rules = {});

  // Begins anew. Buffers of higher priority are tried first, and more so those
  // that were left over in recent failures.
  void Start(int64_t capacity_bytes, std::vector<int64_t> priorities);

  // Goes on until there is an answer, `work()` reaches its limit, or `choices`
  // have been made since the start.
  Answer Continue(int64_t work_limit, int64_t choices);

  // After kFits.
  const std::vector<int64_t>& offsets() const { return rest_; }
  // After kImpossible: no capacity below this would do either.
  int64_t floor_bytes() const { return least_excess_; }

  int64_t work() const { return work_; }
  int64_t choices() const { return choices_; }

 private:
  enum class Status : uint8_t { kFree, kPostponed, kPlaced };

  // The waiting buffers among the items [first, last), and the index in
  // `groups_` of the group to search after them.
  struct Group {
    uint32_t first = 0;
    uint32_t last = 0;
    uint32_t next = 0;
  };

  // What an item was before a choice.
  struct Change {
    uint32_t id = 0;
    Status status = Status::kFree;
    int64_t rest = 0;
  };

  struct Choice {
    uint32_t id = 0;
    uint32_t group = 0;
    // The sizes of `groups_`, `trail_` and `reasons_` before it.
    size_t groups = 0;
    size_t trail = 0;
    size_t reasons = 0;
  };

  bool Step();
  bool Split();
  bool BoundPostponed();
  bool CheckTops();
  bool CheckSections();
  int64_t SectionTop(int64_t section, int64_t from) const;
  uint32_t Choose();
  void Place(uint32_t id);
  void Charge(uint32_t id, int64_t sign);
  void Undo(size_t trail);
  bool Backtrack();
  void Postpone(const Choice& choice);

  std::span<const Contacts::Neighbour> Supports(uint32_t id) const;
  void Blame(uint32_t id);
  void BlameWithSupports(uint32_t id);
  void ClearBlame();

  const Contacts& contacts_;
  PruningRules rules_;
  int64_t capacity_bytes_ = 0;
  std::vector<int64_t> priorities_;

  // By item. `rest_` is where it would come to lie on what is placed, and
  // `least_` a bound on its offset.
  std::vector<Status> status_;
  std::vector<int64_t> rest_;
  std::vector<int64_t> least_;
  // By section: the bytes that wait, and the member that last proved low
  // enough for them to fit.
  std::vector<int64_t> waiting_bytes_;
  std::vector<uint32_t> witness_;

  // Entry 0 stands for no group.
  std::vector<Group> groups_;
  uint32_t group_ = 0;
  std::vector<Choice> path_;
  std::vector<Change> trail_;

  // The current group: its waiting items, those of them that are postponed,
  // the sections they span, and the lowest rest of a free one.
  std::vector<uint32_t> members_;
  std::vector<uint32_t> postponed_;
  Lifetime span_;
  int64_t level_ = 0;
  std::vector<int32_t> candidates_;

  // After a failure, waiting items that would not fit even if they were alone.
  // `reasons_` keeps those for which each postponed item was not placed.
  enum class Blamed : uint8_t { kNo, kYes, kWithSupports };
  std::vector<uint32_t> culprits_;
  std::vector<Blamed> blamed_;
  std::vector<uint32_t> reasons_;
  std::vector<uint32_t> unexplained_;
  int64_t least_excess_ = 0;

  // Learned from failures and kept, fading, from one start to the next.
  std::vector<int64_t> section_weights_;
  std::vector<int64_t> urgency_;
  std::vector<int64_t> left_over_;
  int64_t failures_ = 0;

  int64_t work_ = 0;
  int64_t choices_ = 0;
};

}  // namespace memplan
