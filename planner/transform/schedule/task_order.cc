#include "planner/transform/schedule/task_order.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <cstdint>
#include <numeric>
#include <unordered_set>
#include <utility>
#include <vector>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

constexpr int64_t kMaxExactTasks = 64;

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

// Gives the tasks at [begin, end) the order with the lowest peak, by a search
// over the sets of them that can have run. Each task tried is taken from
// `work`; if that runs out, the best order so far stands. Returns whether the
// peak fell.
bool OrderExactly(TaskOrder& order, int64_t begin, int64_t end, int64_t& work) {
  assert(begin < end && end - begin <= kMaxExactTasks);
  SubsetSearch search(order, begin, end, work);
  bool improved = false;
  while (order.Offer(begin, search.FindBelow(order.Peak(begin, end)))) {
    improved = true;
  }
  return improved;
}

constexpr int kOrderRounds = 4;
// The most tasks that move together.
constexpr size_t kMaxConvoy = 8;
// How far a window reaches to each side of a peak that is not the highest.
constexpr int64_t kLocalReach = 10;

// Work counts the tasks looked at. Moves have a share for each task.
constexpr int64_t kMoveWorkPerTask = 1500;
constexpr int64_t kLocalWindowWork = 300;
constexpr int64_t kHighestWindowsWork = 100'000;

enum class Direction { kEarlier = -1, kLater = 1 };

class PeakSearch {
 public:
  explicit PeakSearch(TaskOrder& order)
      : order_(order),
        move_work_(kMoveWorkPerTask * order.size()),
        tied_in_(order.size()) {}

  // Moves come first: they seldom raise one peak to lower another.
  void Run() {
    for (int round = 0; round < kOrderRounds; ++round) {
      bool improved = MoveAll(Direction::kEarlier);
      improved |= MoveAll(Direction::kLater);
      if (round == 0) improved |= order_.Offer(0, OnDemand());
      improved |= SearchWindows();
      if (!improved) return;
    }
  }

 private:
  bool MoveAll(Direction direction) {
    std::vector<uint32_t> ids = order_.ids();
    // Those ahead go first, and so make way.
    if (direction == Direction::kLater) std::ranges::reverse(ids);
    bool improved = false;
    for (const uint32_t id : ids) improved |= Move(id, direction);
    return improved;
  }

  // Sinks a task that takes memory, or hoists one that frees it, up to the next
  // task that is tied to it. Failing that, the two go on as a convoy.
  bool Move(uint32_t id, Direction direction) {
    const int64_t step = static_cast<int64_t>(direction);
    const int64_t start = order_.position(id);
    const auto goes_on = [&](int64_t at) {
      return at >= 0 && at < order_.size() && move_work_ > 0;
    };
    ++move_;
    convoy_.clear();
    passed_.clear();
    // The most that the tasks passed can be relieved of.
    int64_t relief_bytes = 0;
    for (int64_t at = start; goes_on(at) && convoy_.size() < kMaxConvoy;) {
      Join(order_.ids()[at], direction);
      relief_bytes +=
          step * (order_.bytes_before(at + 1) - order_.bytes_before(at));
      const size_t passed_before = passed_.size();
      for (at += step; goes_on(at) && tied_in_[order_.ids()[at]] != move_;
           at += step) {
        passed_.push_back(order_.ids()[at]);
        --move_work_;
      }
      if (relief_bytes > 0 && passed_.size() > passed_before &&
          OfferMove(start, direction)) {
        return true;
      }
    }
    return false;
  }

  void Join(uint32_t id, Direction direction) {
    convoy_.push_back(id);
    const Task& task = order_.task(id);
    const auto& tied =
        direction == Direction::kLater ? task.successors : task.predecessors;
    for (const uint32_t other : tied) tied_in_[other] = move_;
    move_work_ -= std::ssize(tied);
  }

  bool OfferMove(int64_t start, Direction direction) {
    std::vector<uint32_t> ids = passed_;
    llvm::append_range(ids, convoy_);
    move_work_ -= std::ssize(ids);
    if (direction == Direction::kLater) return order_.Offer(start, ids);
    std::ranges::reverse(ids);
    return order_.Offer(start + 1 - std::ssize(ids), ids);
  }

  // Depth first from the tasks that nothing follows, which finishes one branch
  // before it starts the next, however long they are.
  std::vector<uint32_t> OnDemand() const {
    std::vector<uint32_t> ids;
    std::vector<bool> reached(order_.size());
    // A task, and how many of its predecessors have been seen to.
    std::vector<std::pair<uint32_t, size_t>> stack;
    for (const uint32_t root : order_.ids()) {
      if (order_.task(root).successors.empty()) stack.emplace_back(root, 0);
      while (!stack.empty()) {
        auto& [id, seen] = stack.back();
        const auto& predecessors = order_.task(id).predecessors;
        if (seen == predecessors.size()) {
          ids.push_back(id);
          stack.pop_back();
        } else if (const uint32_t next = predecessors[seen++]; !reached[next]) {
          reached[next] = true;
          stack.emplace_back(next, 0);
        }
      }
    }
    return ids;
  }

  bool IsLocalPeak(int64_t at) const {
    const int64_t bytes = order_.bytes_during(at);
    return (at == 0 || order_.bytes_during(at - 1) < bytes) &&
           (at + 1 == order_.size() || order_.bytes_during(at + 1) <= bytes);
  }

  // The last position of a window on one side of `peak`. It stops short of any
  // higher task, or else at the narrowest point in the far half of its reach.
  int64_t WindowEdge(int64_t peak, int64_t reach, Direction direction) const {
    const int64_t step = static_cast<int64_t>(direction);
    const auto crossing_bytes = [&](int64_t at) {
      return order_.bytes_before(step > 0 ? at + 1 : at);
    };
    int64_t edge = peak;
    for (int64_t distance = 1; distance <= reach; ++distance) {
      const int64_t at = peak + step * distance;
      if (at < 0 || at == order_.size() ||
          order_.bytes_during(at) > order_.bytes_during(peak)) {
        return at - step;
      }
      if (2 * distance <= reach || crossing_bytes(at) <= crossing_bytes(edge)) {
        edge = at;
      }
    }
    return edge;
  }

  bool SearchAround(int64_t peak, int64_t reach, int64_t& work) {
    const int64_t begin = WindowEdge(peak, reach, Direction::kEarlier);
    const int64_t end = WindowEdge(peak, reach, Direction::kLater) + 1;
    return work > 0 && end - begin > 1 &&
           OrderExactly(order_, begin, end, work);
  }

  bool SearchWindows() {
    const bool small = order_.size() <= kMaxExactTasks;
    bool improved =
        small && OrderExactly(order_, 0, order_.size(), highest_work_);
    const int64_t highest_bytes = order_.Peak(0, order_.size());
    for (int64_t at = 0; at < order_.size(); ++at) {
      if (!IsLocalPeak(at)) continue;
      int64_t work = kLocalWindowWork;
      improved |= SearchAround(at, kLocalReach, work);
      if (!small && order_.bytes_during(at) == highest_bytes) {
        improved |= SearchAround(at, kMaxExactTasks / 2 - 1, highest_work_);
      }
    }
    return improved;
  }

  TaskOrder& order_;
  int64_t move_work_;
  int64_t highest_work_ = kHighestWindowsWork;
  // Of the current move, in the order in which it met them.
  std::vector<uint32_t> convoy_;
  std::vector<uint32_t> passed_;
  // By task, the last move whose convoy could not pass it.
  std::vector<int64_t> tied_in_;
  int64_t move_ = 0;
};

}  // namespace

// Backwards, since the first holder met is then the one that frees a value.
template <typename Visit>
bool TaskOrder::Simulate(int64_t begin, std::span<const uint32_t> ids,
                         Visit visit) {
  ++simulation_;
  const int64_t end = begin + std::ssize(ids);
  int64_t bytes = before_[end];
  for (int64_t at = end; at-- > begin;) {
    const Task& step = tasks_[ids[at - begin]];
    Release release;
    for (const Hold& hold : step.holds) {
      if (last_holders_[hold.value] < end &&
          met_in_[hold.value] != simulation_) {
        met_in_[hold.value] = simulation_;
        release.Add(hold);
      }
    }
    bytes += release.freed_bytes - step.allocated_bytes;
    if (!visit(at, bytes, release.BytesDuring(step, bytes))) return false;
  }
  return true;
}

TaskOrder::TaskOrder(std::span<const Task> tasks, size_t value_count)
    : tasks_(tasks),
      order_(tasks.size()),
      positions_(tasks.size()),
      before_(tasks.size() + 1),
      during_(tasks.size()),
      last_holders_(value_count),
      met_in_(value_count) {
  std::iota(order_.begin(), order_.end(), 0);
  Take(0, order_);
}

int64_t TaskOrder::Peak(int64_t begin, int64_t end) const {
  return *std::max_element(during_.begin() + begin, during_.begin() + end);
}

void TaskOrder::Take(int64_t begin, std::span<const uint32_t> ids) {
  Simulate(begin, ids, [&](int64_t at, int64_t before, int64_t during) {
    before_[at] = before;
    during_[at] = during;
    return true;
  });
  const int64_t end = begin + std::ssize(ids);
  for (int64_t at = begin; at < end; ++at) {
    const uint32_t id = ids[at - begin];
    order_[at] = id;
    positions_[id] = at;
    for (const Hold& hold : tasks_[id].holds) {
      if (last_holders_[hold.value] < end) last_holders_[hold.value] = at;
    }
  }
}

bool TaskOrder::Offer(int64_t begin, std::span<const uint32_t> ids) {
  bool improved = false;
  int64_t first = begin;
  int64_t farthest = begin;
  for (int64_t at = begin; at < begin + std::ssize(ids); ++at) {
    farthest = std::max(farthest, positions_[ids[at - begin]]);
    // Where both orders have run the same tasks, the same bytes are live.
    if (farthest > at) continue;
    if (first < at) {
      const auto stretch = ids.subspan(first - begin, at + 1 - first);
      const int64_t peak = Peak(first, at + 1);
      if (Simulate(first, stretch, [&](int64_t, int64_t, int64_t during) {
            return during < peak;
          })) {
        Take(first, stretch);
        improved = true;
      }
    }
    first = at + 1;
  }
  return improved;
}

void LowerPeaks(TaskOrder& order) {
  if (order.size() > 1) PeakSearch(order).Run();
}

}  // namespace memplan
