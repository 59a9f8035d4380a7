#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// Why running the plan could give other values than its source graph does, or
// its figures mislead; empty if it is valid. Stops after a few faults.
std::vector<std::string> Verify(const Plan& plan);

// The same, but arenas may pass their tiers' capacities and the cap.
std::vector<std::string> VerifyPlacement(const Plan& plan);

// The bytes that a program's arenas take of each of the options' tiers.
struct TierUse {
  const fb::Tier* tier = nullptr;
  int64_t bytes = 0;
};
std::vector<TierUse> TierUses(const Plan& plan, const Program& program);

}  // namespace memplan
