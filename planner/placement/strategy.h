// One way of making a part smaller, which the portfolio runs a turn at a time.
#pragma once

#include <cstdint>
#include <vector>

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

class Strategy {
 public:
  virtual ~Strategy() = default;

  // Spends about `work`; more if its smallest step is larger. The result
  // depends only on the arguments of this turn and the earlier ones.
  virtual TurnResult Turn(const Bounds& bounds, int64_t work) = 0;
};

}  // namespace memplan
