#pragma once

#include <vector>

#include "profiler/measure/profile.h"

namespace memplan {

// Runs the session, whose inputs must be set, one step at a time. Leaves the
// live bytes unset.
llvm::Expected<std::vector<ExecutedStep>> TimeSteps(Session& session);

std::vector<StepTime> SumByStep(std::span<const ExecutedStep> executed,
                                const Names& names);

}  // namespace memplan
