// The complete searches as strategies: which capacities they are asked about,
// and when they begin anew.
#pragma once

#include <cstdint>
#include <memory>

#include "planner/placement/bottom_up.h"
#include "planner/placement/priority.h"
#include "planner/placement/strategy.h"

namespace memplan {

enum class Aim : uint8_t {
  // Many short attempts to reach the goal.
  kGoal,
  // The same for some size between the goal and the best.
  kStep,
  // Ever longer attempts to show that the goal is out of reach.
  kRaiseFloor,
  // The same for anything below the best.
  kProveBest,
};

// These borrow their arguments.
std::unique_ptr<Strategy> MakeBottomUpSearch(const Contacts& contacts,
                                             const Traits& traits, Aim aim,
                                             uint32_t variant);
std::unique_ptr<Strategy> MakePairwiseSearch(const Problem& problem);

}  // namespace memplan
