// A rough model of how long steps take, by which the planner bounds what
// cutting them costs. Time is counted in flops.
#pragma once

#include <vector>

#include "planner/ir/graph.h"
#include "schema/targets.h"

namespace memplan {

// Winograd's method makes so many rows at once.
inline constexpr int64_t kWinogradRows = 4;

struct StepTiming {
  // How often loops run it.
  double runs = 1;
  // Of one run, and the part of that which each slice of its rows would take
  // again: the call, and reading the weights.
  double time = 0;
  double fixed = 0;
  // What it would take more if its slices were too thin for Winograd's method.
  double if_thin = 0;
};

// By node.
std::vector<StepTiming> TimeSteps(const Graph& graph, const EntryPoint& entry,
                                  const StepCosts& costs);

}  // namespace memplan
