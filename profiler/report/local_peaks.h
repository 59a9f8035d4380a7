// The highest peaks of a rank, with the repeats of each folded into it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "profiler/report/peak.h"

namespace memplan {

struct LocalPeak {
  // The highest of its repeats.
  Level level;
  std::optional<StepInfo> step;
  // How often it occurs, as it does once in each layer.
  int64_t count = 1;
};

// A few, the highest first, which is the peak itself.
std::vector<LocalPeak> FindLocalPeaks(const Plan& plan, uint32_t rank,
                                      const Peak& peak);

}  // namespace memplan
