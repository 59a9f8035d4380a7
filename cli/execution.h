// What `run`, `profile`, `generate` and `train` share: a plan, its weights, its
// ranks, and files of tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FileSystem.h"
#include "planner/driver/input_file.h"
#include "runtime/session/runner.h"

namespace memplan {

// Notices writes to a file from its construction on. One that is deleted, or
// replaced by a rename, stays as it was for those who have it open.
class WatchedFile {
 public:
  // Watches nothing unless the path is a regular file's.
  explicit WatchedFile(std::string path);
  WatchedFile(const WatchedFile&) = delete;
  WatchedFile& operator=(const WatchedFile&) = delete;
  ~WatchedFile();

  // By size and time. Cheap, and for any thread.
  llvm::Error CheckUntouched() const;

  // What CheckUntouched fails with.
  llvm::Error Changed() const;

 private:
  std::string path_;
  int descriptor_ = -1;
  llvm::sys::fs::file_status first_;
};

struct Execution {
  Plan plan;
  LocalRanks& ranks;
  // The job's, with all of the weights.
  SessionOptions options;
  InputFile weights_file;
  std::optional<WatchedFile> weights_watch;
  // Of every file read. The plan's is the first.
  std::vector<std::string> paths;
};

using ExecutionCommand = llvm::Error (*)(const Flags&, Execution&, Report&);

llvm::Error RunCommand(const Flags&, Execution&, Report&);
llvm::Error ProfileCommand(const Flags&, Execution&, Report&);
llvm::Error GenerateCommand(const Flags&, Execution&, Report&);
llvm::Error TrainCommand(const Flags&, Execution&, Report&);

// Reads a plan that can be run, and joins the job's other processes. If
// `command` fails in any of them, it fails in all.
llvm::Error WithExecution(const Flags& flags, Report& report,
                          ExecutionCommand command);

// Reads the weights, and checks that they are the plan's.
llvm::Error LoadWeights(const Flags& flags, Execution& execution);

// Does `work`, which runs the ranks. Fails in every process if the weights of
// any have changed meanwhile, so that no result of them is written.
llvm::Error WatchingWeights(Execution& execution,
                            llvm::function_ref<llvm::Error()> work);

// The same, with the plan loaded on every rank. An error names the plan.
llvm::Error WithEngine(Execution& execution,
                       llvm::function_ref<llvm::Error(Engine&)> work);

llvm::Expected<int64_t> ParseCountFromOne(const char* flag,
                                          const std::string& text);

// The entry point that --entry names, or else the first. Also applies --lane.
llvm::Expected<Interface> ChooseEntryPoint(const Flags& flags,
                                           Execution& execution,
                                           Report& report);

llvm::Error MakeOutputFolder(const std::string& folder);

// One for each of the interface's inputs. Those of separate ranks that are in
// other processes stay empty.
llvm::Expected<std::vector<Array>> LoadInputs(const Flags& flags,
                                              const Interface& interface,
                                              Execution& execution);

// Writes output_N.npy for each output but None, in rank_R/ if the ranks are
// separate.
llvm::Error WriteOutputs(const Execution& execution, const Interface& interface,
                         const Outputs& outputs, const std::string& folder,
                         Report& report);

}  // namespace memplan
