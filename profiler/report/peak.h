// Explains a rank's live peak.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "profiler/report/buffer_facts.h"

namespace memplan {

struct PeakBuffer {
  std::string name;
  // Those that are live at the peak.
  int64_t bytes = 0;
  std::string pool;
  int64_t offset = 0;
  int64_t begin = 0;
  int64_t end = 0;
  bool is_input = false;
  bool is_output = false;
  std::optional<StepInfo> producer;
  // What keeps it alive, unless it is an output.
  std::optional<StepInfo> last_use;
};

struct Peak {
  // Of the entry point that holds the peak.
  std::vector<Level> levels;
  Level peak;
  std::optional<StepInfo> step;
  // The largest first.
  std::vector<PeakBuffer> buffers;
};

Peak ExplainPeak(const Plan& plan, uint32_t rank);

}  // namespace memplan
