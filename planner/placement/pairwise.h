// The complete search for buffers that can interlock, through gaps that keep
// bytes other than their first. It finds two pieces that collide and tries each
// above the other. Far weaker than the bottom-up search: for small parts only.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

class PairwiseSearch {
 public:
  // Borrows `problem`, all of whose buffers must need room.
  PairwiseSearch(const Problem& problem, int64_t capacity_bytes);

  // Goes on until there is an answer or `work()` reaches its limit.
  Answer Continue(int64_t work_limit);

  // After kFits.
  const std::vector<int64_t>& offsets() const { return offsets_; }
  int64_t work() const { return work_; }

 private:
  // The offset of `upper` is at least that of `lower` plus `bytes`.
  struct Order {
    uint32_t lower = 0;
    uint32_t upper = 0;
    int64_t bytes = 0;
  };

  // One of the two must hold.
  struct Pair {
    Order one;
    Order other;
  };

  struct Choice {
    Order order;
    std::optional<Order> alternative;
    std::vector<int64_t> offsets_before;
  };

  bool Holds(const Order& order) const;
  bool Raise(bool aligned);
  bool Feasible();
  bool HasCycle();
  bool Backtrack();

  const Problem& problem_;
  int64_t capacity_bytes_;
  std::vector<Pair> pairs_;
  // No placement that obeys the path's orders has a buffer lower than this.
  std::vector<int64_t> offsets_;
  std::vector<Choice> path_;
  bool new_order_ = false;
  int64_t work_ = 0;
};

}  // namespace memplan
