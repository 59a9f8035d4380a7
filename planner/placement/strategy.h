// One way of making a part smaller, which the portfolio runs a turn at a time.
#pragma once

#include <cstdint>
#include <vector>

namespace memplan {

// How the part stood when the round began.
struct Standing {
  int64_t size_bytes = 0;
  // Nothing smaller is of use or possible. Below `size_bytes`.
  int64_t goal_bytes = 0;
};

struct Finding {
  // A valid placement of the part, or none.
  std::vector<int64_t> offsets;
  // Proved: the part has no smaller placement.
  int64_t floor_bytes = 0;
  int64_t work = 0;
};

class Strategy {
 public:
  virtual ~Strategy() = default;

  // Spends about `work`; more if its smallest step is larger. The finding
  // depends only on the arguments of this turn and the earlier ones.
  virtual Finding Turn(const Standing& standing, int64_t work) = 0;
};

}  // namespace memplan
