// The strategies that work on one part.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "planner/placement/contacts.h"
#include "planner/placement/heuristics.h"
#include "planner/placement/part.h"

namespace memplan {

// The part's best size when the round began, and the size to aim for.
struct Bounds {
  int64_t size_bytes = 0;
  // Nothing smaller is of use or possible. Below `size_bytes`.
  int64_t goal_bytes = 0;
};

struct TurnResult {
  // A valid placement of the part, or none.
  std::vector<int64_t> offsets;
  // Proved: the part has no smaller placement.
  int64_t floor_bytes = 0;
  int64_t work = 0;
};

// One way of making a part smaller, which the portfolio runs a turn at a time.
class Strategy {
 public:
  virtual ~Strategy() = default;

  // Spends about `work`; more if its smallest step is larger. The result
  // depends only on the arguments of this turn and the earlier ones.
  virtual TurnResult Turn(const Bounds& bounds, int64_t work) = 0;
};

// The most strategies of a part, and so the most cores that it keeps busy.
constexpr size_t kMaxStrategies = 16;

class StrategySet {
 public:
  // Borrows `part`. Each generation searches differently.
  StrategySet(const Part& part, uint32_t generation);

  // What it costs to form, apart from its turns.
  int64_t setup_work() const;

  size_t size() const { return members_.size(); }

  // Different members may take their turns at the same time.
  TurnResult Turn(size_t member, const Bounds& bounds, int64_t work);

 private:
  std::unique_ptr<Strategy> MakeStrategy(size_t member);

  const Part& part_;
  Greedy greedy_;
  size_t first_variant_;
  int64_t pairs_;
  bool searches_completely_;
  std::once_flag contacts_once_;
  std::optional<Contacts> contacts_;
  // Each is made for its first turn.
  std::vector<std::unique_ptr<Strategy>> members_;
};

}  // namespace memplan
