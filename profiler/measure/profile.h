// Measures a plan by running it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "profiler/measure/heap_counter.h"
#include "profiler/measure/session.h"

namespace memplan {

struct Profile {
  // False if corruption stopped the first run. Then only `findings` is set.
  bool completed = false;
  // The extent of the arena that the run changed.
  int64_t measured_bytes = 0;
  // The peak of bytes between an executed first write and last read.
  int64_t measured_live_bytes = 0;
  int64_t workspace_bytes = 0;
  std::optional<HeapCounts> heap;
  int64_t steps_run = 0;
  double run_seconds = 0;
  // Whether a run with dead bytes poisoned equals one that shares nothing.
  bool outputs_match = false;
  // What the runs showed to be wrong with the plan.
  std::vector<std::string> findings;
  Outputs outputs;
};

// Runs the entry point four times: traced, timed, poisoned and unshared. It
// trusts no lifetime of the plan's, and does not ask the verifier.
llvm::Expected<Profile> MeasurePlan(const Plan& plan,
                                    const SessionOptions& options,
                                    std::span<const Array> inputs);

}  // namespace memplan
