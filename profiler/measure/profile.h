// Measures a plan by running it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "profiler/measure/heap_counter.h"
#include "runtime/session/session.h"

namespace memplan {

struct StepTime {
  uint32_t step = 0;
  std::string op;
  // Over all the times that it ran.
  double seconds = 0;
};

// One time that a step ran.
struct ExecutedStep {
  uint32_t step = 0;
  double seconds = 0;
  // Of the arenas during the step: as observed, and by the plan's lifetimes.
  int64_t measured_live_bytes = 0;
  int64_t planned_live_bytes = 0;
};

// Of a GPU. What other processes hold counts as used.
struct DeviceMemory {
  std::string name;
  // With the context made and nothing loaded.
  int64_t used_before_bytes = 0;
  // After the plan has run.
  int64_t used_after_bytes = 0;
  // Arena, weights, state and workspace.
  int64_t allocated_bytes = 0;

  // Libraries' own memory, kernels' code and the driver's rounding.
  int64_t library_bytes() const {
    return std::max<int64_t>(
        used_after_bytes - used_before_bytes - allocated_bytes, 0);
  }
};

struct Profile {
  // False if corruption stopped the first run, or a kernel wrote outside its
  // results. Then only `findings` is set.
  bool completed = false;
  // The extent of the arena that the run changed.
  int64_t measured_bytes = 0;
  // The peak of bytes between an executed first write and last read.
  int64_t measured_live_bytes = 0;
  int64_t workspace_bytes = 0;
  // Of a run on the CPU.
  std::optional<HeapCounts> heap;
  std::optional<DeviceMemory> device;
  int64_t steps_run = 0;
  // Of one run. See BackendReport.
  int64_t fallback_launches = 0;
  double run_seconds = 0;
  // Of a run that replays CUDA graphs, if any could be recorded: its time, how
  // many it replays, and the kernels, copies and fills in them.
  std::optional<double> graph_seconds;
  int64_t graphs = 0;
  int64_t graph_launches = 0;
  // In the order of the steps.
  std::vector<StepTime> step_times;
  // In the order of their running.
  std::vector<ExecutedStep> executed;
  // Whether a run with dead bytes poisoned equals one that shares nothing.
  bool outputs_match = false;
  // Why that run could not be loaded, as when a GPU cannot hold it; else empty.
  std::string not_compared;
  // What the runs showed to be wrong with the plan.
  std::vector<std::string> findings;
  Outputs outputs;
};

// Runs the entry point traced, watched, timed, step by step, unshared and
// poisoned. It trusts no lifetime of the plan's, and does not ask the verifier.
// A rank's peers call it at the same time, and all make the same runs.
llvm::Expected<Profile> MeasurePlan(const Plan& plan,
                                    const SessionOptions& options,
                                    std::span<const Array> inputs);

}  // namespace memplan
