// The commands, one file each, and what they share.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/output_files.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/driver/option_table.h"
#include "planner/driver/planner.h"
#include "profiler/html/page.h"
#include "profiler/report/json.h"
#include "profiler/report/summary.h"

namespace memplan {

// What differs between the program and the planner's library.
struct Caller {
  SearchObserver* observer = nullptr;
  bool colour = false;
  // Running a plan takes over a process: its cores, its signals and MPI.
  bool may_run_plans = false;
  // For remarks on the arguments.
  llvm::raw_ostream* remarks = &llvm::nulls();
};

// Flags as typed. Commands resolve them, so that their errors are ours.
struct Flags {
  Caller caller;
  // The positional arguments.
  std::vector<std::string> files;

  // The planning flags, which the table of options has parsed.
  OptionValues planning;

  // plan
  std::optional<std::string> output;
  std::optional<std::string> weights_out;
  std::optional<std::string> buffers;
  std::optional<std::string> header;
  std::optional<std::string> firmware;

  // inspect and profile
  std::optional<std::string> html;
  std::optional<std::string> rank;

  // check
  std::optional<std::string> baseline;
  std::optional<std::string> tolerance;
  std::optional<std::string> markdown;
  std::optional<std::string> junit;
  bool update = false;

  // fit
  std::optional<std::string> vary;

  // verify
  std::vector<std::string> models;

  // run and profile
  std::optional<std::string> weights;
  std::vector<std::string> inputs;
  std::optional<std::string> output_dir;
  std::optional<std::string> device;
  bool tf32 = false;
  std::optional<std::string> trace;
  std::optional<std::string> entry;
  std::optional<std::string> lane;
  std::optional<std::string> repeat;
  std::optional<std::string> timeout;

  // generate
  std::vector<std::string> prompts;
  std::optional<std::string> prompts_file;
  std::optional<std::string> max_new_tokens;
  std::vector<std::string> stop_tokens;

  // train
  std::string token_ids;
  std::optional<std::string> targets;
  std::optional<std::string> steps;
  std::optional<std::string> resume;
  std::optional<std::string> lr;
  std::optional<std::string> betas;
  std::optional<std::string> eps;
  std::optional<std::string> weight_decay;
  bool poison = false;
};

// A command fills in both forms, and one of them is printed.
struct Report {
  llvm::json::Object json;
  // If there are any, they are its "ranks".
  JsonRows ranks;
  llvm::json::Object options;
  std::string text;
  // Why the answer is no; empty if it is yes.
  std::vector<std::string> objections;
  // Another process of the job prints the rest.
  bool only_errors = false;
};

llvm::Error PlanCommand(const Flags& flags, Report& report);
llvm::Error InspectCommand(const Flags& flags, Report& report);
llvm::Error VerifyCommand(const Flags& flags, Report& report);
llvm::Error ApplyCommand(const Flags& flags, Report& report);
llvm::Error CheckCommand(const Flags& flags, Report& report);
llvm::Error FitCommand(const Flags& flags, Report& report);

// Runs the command that `arguments`, which lack the program's name, ask for.
llvm::Error ParseAndExecute(std::span<const std::string> arguments,
                            const Caller& caller, Report& report);

// One file for each rank.
llvm::Expected<std::vector<InputFile>> OpenAll(
    const std::vector<std::string>& paths);

// With the external data of ONNX models, which may be a safetensors file too.
llvm::Expected<std::vector<std::string>> SourcePaths(
    std::span<const InputFile> inputs);

// Borrows the file.
llvm::Expected<Plan> LoadPlan(const InputFile& file);

// The plan's options and figures, and the limits that it misses.
Summary ReportSummary(const Plan& plan, Report& report);

// An objection for each limit not met.
void ReportMisses(const Plan& plan, const Summary& summary, Report& report);

// Objects with each finding about the file at `path`. True if there was one.
bool ReportFindings(const std::string& path,
                    const std::vector<std::string>& findings, Report& report);

// Whether the text is a number from 0 to below `limit`.
bool ParseBelow(llvm::StringRef text, double limit, double& value);

// The value of --rank or --lane, of which the plan has `count`.
llvm::Expected<uint32_t> ParseIndex(const char* noun, llvm::StringRef text,
                                    size_t count);

// The one that --rank names, or else the one that needs most.
llvm::Expected<uint32_t> ChooseRank(const Flags& flags, const Summary& summary);

void ReportNotes(const std::vector<std::string>& notes, Report& report);

// Adds the page to `files` if --html asks for one, titled after the input.
llvm::Error StagePage(const Flags& flags, const Plan& plan, PageOptions options,
                      OutputFiles& files, Report& report);

}  // namespace memplan
