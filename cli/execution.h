// What `run`, `profile` and `generate` share: a plan, its weights and its
// ranks.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"
#include "planner/driver/input_file.h"
#include "profiler/measure/session.h"
#include "profiler/ranks/interface.h"
#include "profiler/ranks/team.h"

namespace memplan {

struct Execution {
  Plan plan;
  Team& team;
  // The job's, with all of the weights.
  SessionOptions options;
  InputFile weights_file;
  // Of every file read.
  std::vector<std::string> paths;
};

// Reads a plan that can be run, and joins the job's other processes. If `work`
// fails in any of them, it fails in all.
llvm::Error WithExecution(const Flags& flags, Report& report,
                          llvm::function_ref<llvm::Error(Execution&)> work);

// Reads the weights, and checks that they are the plan's.
llvm::Error LoadWeights(const Flags& flags, Execution& execution);

// The entry point that --entry names, or else the first. Also applies --lane.
llvm::Expected<Interface> ChooseEntryPoint(const Flags& flags,
                                           Execution& execution,
                                           Report& report);

}  // namespace memplan
