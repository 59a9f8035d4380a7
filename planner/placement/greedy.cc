#include "planner/placement/greedy.h"

#include "planner/placement/first_fit.h"

namespace memplan {

std::vector<int64_t> Greedy::Place(Fit fit, std::span<const int64_t> priorities,
                                   int64_t& work) const {
  if (fit == Fit::kFirst) return FirstFit(part_.problem, priorities, {}, work);
  std::vector<int64_t> offsets = skyline_.Fill(priorities, work);
  if (part_.plain) return offsets;
  // The skyline's order from the bottom up, with every constraint obeyed.
  for (int64_t& offset : offsets) offset = -offset;
  return FirstFit(part_.problem, offsets, {}, work);
}

}  // namespace memplan
