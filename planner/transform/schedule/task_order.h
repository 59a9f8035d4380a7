// Ordering for a low peak, with nothing left of the graph but tasks and bytes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "llvm/ADT/SmallVector.h"

namespace memplan {

// Some bytes that are freed after the last of the tasks that hold them.
struct Hold {
  uint32_t value = 0;
  int64_t bytes = 0;
  // If they die here, the task's result can lie on them. All such holds of one
  // task are equally large.
  bool overwritable = false;
};

// A node, or a whole region. Tasks are numbered in an order that is valid.
struct Task {
  llvm::SmallVector<uint32_t, 4> predecessors;
  llvm::SmallVector<uint32_t, 4> successors;
  // Each value at most once.
  llvm::SmallVector<Hold, 3> holds;
  int64_t allocated_bytes = 0;
  // Needed only while it runs.
  int64_t scratch_bytes = 0;
};

// What a task gives back, by the holds that end with it.
struct Release {
  int64_t freed_bytes = 0;
  int64_t reused_bytes = 0;

  void Add(const Hold& hold) {
    freed_bytes += hold.bytes;
    if (hold.overwritable) reused_bytes = hold.bytes;
  }
  int64_t BytesDuring(const Task& task, int64_t bytes_before) const {
    return bytes_before + task.allocated_bytes + task.scratch_bytes -
           reused_bytes;
  }
};

// An order of tasks that only ever improves, and the bytes live along it. Those
// count from an arbitrary level, so only their differences mean anything.
class TaskOrder {
 public:
  // Borrows the tasks, and starts with them as they are numbered.
  TaskOrder(std::span<const Task> tasks, size_t value_count);

  int64_t size() const { return std::ssize(order_); }
  const std::vector<uint32_t>& ids() const { return order_; }
  const Task& task(uint32_t id) const { return tasks_[id]; }
  int64_t position(uint32_t id) const { return positions_[id]; }
  int64_t last_holder(uint32_t value) const { return last_holders_[value]; }

  // Both by position; the first also at size().
  int64_t bytes_before(int64_t at) const { return before_[at]; }
  int64_t bytes_during(int64_t at) const { return during_[at]; }
  int64_t Peak(int64_t begin, int64_t end) const;

  // `ids` are the tasks from `begin` on, in another valid order. Takes each of
  // its independent stretches whose peak is lower. Returns whether any was.
  bool Offer(int64_t begin, std::span<const uint32_t> ids);

 private:
  // Calls `visit(position, before, during)` from the last task to the first, as
  // long as it returns true. Returns whether it always did.
  template <typename Visit>
  bool Simulate(int64_t begin, std::span<const uint32_t> ids, Visit visit);
  void Take(int64_t begin, std::span<const uint32_t> ids);

  std::span<const Task> tasks_;
  std::vector<uint32_t> order_;
  std::vector<int64_t> positions_;
  std::vector<int64_t> before_;
  std::vector<int64_t> during_;
  // By value: a position, and the last simulation that met it.
  std::vector<int64_t> last_holders_;
  std::vector<int64_t> met_in_;
  int64_t simulation_ = 0;
};

// Lowers the highest peak and every local one that it can. The work is counted,
// and linear in the number of tasks.
void LowerPeaks(TaskOrder& order);

}  // namespace memplan
