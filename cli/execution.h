// What `run`, `profile` and `generate` share: a plan, its weights and its
// ranks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/watched_file.h"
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
  std::optional<WatchedFile> weights_watch;
  // Of every file read.
  std::vector<std::string> paths;
};

// Reads a plan that can be run, and joins the job's other processes. If `work`
// fails in any of them, it fails in all.
llvm::Error WithExecution(const Flags& flags, Report& report,
                          llvm::function_ref<llvm::Error(Execution&)> work);

// Reads the weights, and checks that they are the plan's.
llvm::Error LoadWeights(const Flags& flags, Execution& execution);

// As Team::OnEachRank. Fails in every process if the weights of any have
// changed meanwhile, so that no result of them is written.
llvm::Error RunRanks(Execution& execution,
                     llvm::function_ref<llvm::Error(Peers&)> work);

// The entry point that --entry names, or else the first. Also applies --lane.
llvm::Expected<Interface> ChooseEntryPoint(const Flags& flags,
                                           Execution& execution,
                                           Report& report);

}  // namespace memplan
