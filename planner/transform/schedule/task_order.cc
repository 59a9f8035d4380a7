#include "planner/transform/schedule/task_order.h"

#include <algorithm>
#include <numeric>

namespace memplan {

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

}  // namespace memplan
