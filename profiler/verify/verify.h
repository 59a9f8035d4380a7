#pragma once

#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// Why running the plan could give other values than its source graph does, or
// its figures mislead; empty if it is valid. Stops after a few faults.
std::vector<std::string> Verify(const Plan& plan);

}  // namespace memplan
