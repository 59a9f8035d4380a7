// Greedy placements, again and again with changing priorities.
#pragma once

#include <cstdint>
#include <memory>

#include "planner/placement/greedy.h"
#include "planner/placement/strategy.h"

namespace memplan {

// Borrows `greedy`. Each `variant` searches differently.
std::unique_ptr<Strategy> MakeLocalSearch(const Greedy& greedy,
                                          uint32_t variant);

}  // namespace memplan
