#pragma once

#include <chrono>
#include <vector>

#include "profiler/measure/profile.h"

namespace memplan {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Runs the session, whose inputs must be set, one step at a time. Leaves the
// live bytes unset.
llvm::Expected<std::vector<ExecutedStep>> TimeSteps(Session& session);

std::vector<StepTime> SumByStep(std::span<const ExecutedStep> executed,
                                const Names& names);

}  // namespace memplan
