// The CI gate: plans a model again, and judges it by a baseline and its limits.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "planner/driver/option_table.h"
#include "planner/driver/planner.h"
#include "profiler/gate/comparison.h"
#include "profiler/report/summary.h"

namespace memplan {

struct GateRequest {
  // For reports and errors.
  std::string model_name;
  std::string baseline_path;
  // The user's, which the baseline's complete.
  OptionValues options;
  GrowthTolerance tolerance;
  // Differences from the baseline are accepted, and it is to be replaced.
  bool update = false;
};

struct GateRun {
  Planned planned;
  Summary summary;
  // The caller writes it, or the plan, if `result.updated`.
  Baseline baseline;
  GateResult result;
};

// Plans with the baseline's options, and the request's in their place. Unless
// it is an update, one that contradicts the baseline is an error.
llvm::Expected<GateRun> RunGate(std::span<const InputFile> inputs,
                                const std::optional<Baseline>& before,
                                const GateRequest& request);

}  // namespace memplan
