// The search for the rewrites that bring a graph's peak down to a goal.
#pragma once

#include <optional>

#include "planner/driver/editor.h"

namespace memplan {

// A graph after the default rewrites.
struct Start {
  Draft draft;
  // The same with its concatenations copied, if it has windows. In place, a
  // skip connection holds room for the other part, which streaming cannot take
  // back.
  std::optional<Draft> unjoined;
};

// What cutting the graph's images costs. Nothing if it has no window.
std::optional<StepCosts> StreamingCosts(const Draft& draft,
                                        const Speedups& speedups);

// If no rewrites reach the goal, it takes those that come closest.
Draft Tighten(const Start& start, Goal goal, double most_flops, Grain finest,
              const Speedups& speedups);

}  // namespace memplan
