// Which flags of --mode train would lower a rank's total.
#pragma once

#include <vector>

#include "profiler/report/inspection.h"

namespace memplan {

// The most bytes first. Empty for any other plan.
std::vector<Advice> AdviseOnTraining(const Plan& plan, const RankSummary& rank,
                                     const Peak& peak);

}  // namespace memplan
