#include "planner/transform/schedule/exact_order.h"

#include <bit>
#include <cassert>
#include <unordered_set>
#include <utility>
#include <vector>

#include "llvm/ADT/DenseMap.h"

namespace memplan {
namespace {

// Bit i stands for the i-th task of the window.
using TaskSet = uint64_t;

constexpr TaskSet Only(int64_t member) { return TaskSet{1} << member; }

class SubsetSearch {
 public:
  SubsetSearch(const TaskOrder& order, int64_t begin, int64_t end,
               int64_t& work)
      : start_bytes_(order.bytes_before(begin)),
        all_(~TaskSet{0} >> (kMaxExactTasks - (end - begin))),
        members_(end - begin),
        work_(work) {
    llvm::SmallDenseMap<uint32_t, TaskSet, 64> holders;
    for (int64_t i = 0; i < end - begin; ++i) {
      Member& member = members_[i];
      member.id = order.ids()[begin + i];
      member.task = &order.task(member.id);
      for (const uint32_t id : member.task->predecessors) {
        if (order.position(id) < begin) continue;
        member.needs |= Only(order.position(id) - begin);
      }
      for (const Hold& hold : member.task->holds) {
        holders[hold.value] |= Only(i);
      }
    }
    for (Member& member : members_) {
      for (const Hold& hold : member.task->holds) {
        if (order.last_holder(hold.value) >= end) continue;
        member.ending.emplace_back(&hold, holders[hold.value]);
      }
    }
  }

  // An order that stays below `limit_bytes`, or nothing. The limit may only
  // fall from call to call, so that a dead end remains one.
  std::vector<uint32_t> FindBelow(int64_t limit_bytes) {
    limit_bytes_ = limit_bytes;
    path_.clear();
    Extend(0, start_bytes_);
    return path_;
  }

 private:
  struct Member {
    uint32_t id = 0;
    const Task* task = nullptr;
    TaskSet needs = 0;
    // Its holds that end within the window, each with all who share it.
    llvm::SmallVector<std::pair<const Hold*, TaskSet>, 3> ending;
  };

  // A member that can run next, and the bytes live after it.
  using Choice = std::pair<int, int64_t>;

  llvm::SmallVector<Choice, 8> Choices(TaskSet done, int64_t bytes) {
    llvm::SmallVector<Choice, 8> choices;
    for (TaskSet left = all_ & ~done; left != 0; left &= left - 1) {
      const int i = std::countr_zero(left);
      const Member& member = members_[i];
      if ((member.needs & ~done) != 0) continue;
      --work_;
      Release release;
      for (const auto& [hold, holders] : member.ending) {
        if ((holders & ~done) == Only(i)) release.Add(*hold);
      }
      if (release.BytesDuring(*member.task, bytes) >= limit_bytes_) continue;
      const int64_t after =
          bytes + member.task->allocated_bytes - release.freed_bytes;
      // No order gains by putting off a task that fits and frees what it takes.
      if (after <= bytes) return {{i, after}};
      choices.emplace_back(i, after);
    }
    return choices;
  }

  bool Extend(TaskSet done, int64_t bytes) {
    if (done == all_) return true;
    if (work_ <= 0 || dead_ends_.contains(done)) return false;
    for (const auto& [i, after] : Choices(done, bytes)) {
      path_.push_back(members_[i].id);
      if (Extend(done | Only(i), after)) return true;
      path_.pop_back();
    }
    dead_ends_.insert(done);
    return false;
  }

  int64_t start_bytes_;
  TaskSet all_;
  std::vector<Member> members_;
  int64_t& work_;
  int64_t limit_bytes_ = 0;
  std::vector<uint32_t> path_;
  std::unordered_set<TaskSet> dead_ends_;
};

}  // namespace

bool OrderExactly(TaskOrder& order, int64_t begin, int64_t end, int64_t& work) {
  assert(begin < end && end - begin <= kMaxExactTasks);
  SubsetSearch search(order, begin, end, work);
  bool improved = false;
  while (order.Offer(begin, search.FindBelow(order.Peak(begin, end)))) {
    improved = true;
  }
  return improved;
}

}  // namespace memplan
