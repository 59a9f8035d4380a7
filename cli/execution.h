// The files that `run` and `profile` read and write.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "planner/driver/input_file.h"
#include "profiler/measure/session.h"

namespace memplan {

struct Execution {
  InputFile plan_file;
  Plan plan;
  InputFile weights_file;
  SessionOptions options;
  // In the order of the entry point's inputs.
  std::vector<Array> inputs;
  // Of every file read.
  std::vector<std::string> paths;
};

// Reads the plan, weights and inputs, and checks that they go together.
llvm::Expected<Execution> LoadExecution(const Flags& flags, Report& report);

// Writes output_N.npy for each output but None, and deletes the other files of
// that pattern, which an earlier run left.
llvm::Error WriteOutputs(const Execution& execution, const Outputs& outputs,
                         const std::string& folder, Report& report);

}  // namespace memplan
