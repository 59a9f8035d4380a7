#include "cli/execution.h"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <mutex>
#include <set>
#include <utility>

#include "profiler/report/json.h"
#include "runtime/comm/launch.h"
#include "runtime/loader/loader.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Such a change explains any other failure.
llvm::Error UnlessWeightsChanged(const Execution& execution,
                                 llvm::Error outcome) {
  if (!execution.weights_watch) return outcome;
  llvm::Error change = execution.weights_watch->CheckUntouched();
  if (!change) return outcome;
  llvm::consumeError(std::move(outcome));
  return change;
}

llvm::Expected<WorldOptions> ParseWorldOptions(const Flags& flags,
                                               const InputFile& plan_file) {
  Digest digest;
  digest.AddBytes(plan_file.text());
  WorldOptions options{.device = &CpuDevice(), .plan_digest = digest.value()};
  double& seconds = options.timeout_seconds;
  if (flags.timeout &&
      (!ParseBelow(*flags.timeout, INFINITY, seconds) || seconds == 0)) {
    return BadInput("--timeout '{0}' is not seconds above 0, such as 30 or 0.5",
                    *flags.timeout);
  }
  if (flags.device == "cuda") {
    MEMPLAN_RETURN_IF_ERROR(ToError(OpenCudaDevice(nullptr, options.device)));
  } else if (flags.tf32) {
    return BadInput("--tf32 is for --device cuda");
  }
  return options;
}

}  // namespace

llvm::Error WithExecution(const Flags& flags, Report& report,
                          ExecutionCommand command) {
  MEMPLAN_ASSIGN_OR_RETURN(InputFile plan_file,
                           InputFile::Open(flags.files[0]));
  // The runtime validates it only once.
  plan_file.Detach();
  MEMPLAN_ASSIGN_OR_RETURN(const Plan plan, LoadPlan(plan_file));
  report.only_errors = plan.rank_count() > 1 && FindLaunch().rank > 0;
  report.options = OptionsJson(plan);
  report.options["device"] = flags.device.value_or("cpu");
  report.options["tf32"] = flags.tf32;
  MEMPLAN_ASSIGN_OR_RETURN(const WorldOptions world,
                           ParseWorldOptions(flags, plan_file));
  report.options["timeout"] = world.timeout_seconds;
  MEMPLAN_ASSIGN_OR_RETURN(LocalRanks ranks, LocalRanks::Open(plan, world));
  report.json["transport"] = std::string(ranks.transport_name());
  Execution execution{.plan = plan,
                      .ranks = ranks,
                      .options = {.device = world.device,
                                  .backend = {.allow_tf32 = flags.tf32}},
                      .paths = flags.files};
  llvm::Error outcome = WithContext(flags.files[0], CheckRunnable(plan));
  std::mutex warning;
  std::set<std::string> warnings;
  execution.options.warn = [&](const char* text) {
    const std::scoped_lock lock(warning);
    warnings.insert(text);
  };
  if (!outcome) outcome = command(flags, execution, report);
  ReportNotes({warnings.begin(), warnings.end()}, report);
  return ranks.End(std::move(outcome));
}

llvm::Error LoadWeights(const Flags& flags, Execution& execution) {
  if (!flags.weights) {
    if (execution.plan.root().weights()->data_bytes() == 0)
      return llvm::Error::success();
    return BadInput(
        "{0}: this plan needs --weights FILE, which `memplan plan MODEL -o "
        "PLAN --weights-out FILE` writes",
        flags.files[0]);
  }
  execution.paths.push_back(*flags.weights);
  const WatchedFile& watch = execution.weights_watch.emplace(*flags.weights);
  execution.options.check_weights = [&watch] { return watch.CheckUntouched(); };
  MEMPLAN_ASSIGN_OR_RETURN(execution.weights_file,
                           InputFile::Open(*flags.weights));
  return UnlessWeightsChanged(
      execution, WithContext(*flags.weights,
                             FindIntactWeights(execution.plan,
                                               execution.weights_file.text(),
                                               execution.options.weights)));
}

llvm::Error WatchingWeights(Execution& execution,
                            llvm::function_ref<llvm::Error()> work) {
  if (llvm::Error error = work()) {
    return UnlessWeightsChanged(execution, std::move(error));
  }
  if (!execution.weights_watch) return llvm::Error::success();
  return execution.ranks.OnEachRank([&](Peers& peers) -> llvm::Error {
    if (peers.rank() == execution.ranks.numbers()[0]) {
      MEMPLAN_RETURN_IF_ERROR(execution.weights_watch->CheckUntouched());
      // A writer may keep the file's time, or put it back.
      std::span<const std::byte> data;
      if (llvm::errorToBool(FindIntactWeights(
              execution.plan, execution.weights_file.text(), data))) {
        return execution.weights_watch->Changed();
      }
    }
    return Barrier(&peers);
  });
}

llvm::Error WithEngine(Execution& execution,
                       llvm::function_ref<llvm::Error(Engine&)> work) {
  const auto load_and_work = [&]() -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(
        Engine engine,
        Engine::Load(execution.plan, execution.options, execution.ranks));
    return work(engine);
  };
  return WithContext(execution.paths[0],
                     WatchingWeights(execution, load_and_work));
}

llvm::Expected<int64_t> ParseCountFromOne(const char* flag,
                                          const std::string& text) {
  int64_t count = 0;
  if (!llvm::StringRef(text).trim().getAsInteger(10, count) && count > 0)
    return count;
  return BadInput("{0} '{1}' is not a number from 1 up", flag, text);
}

llvm::Expected<Interface> ChooseEntryPoint(const Flags& flags,
                                           Execution& execution,
                                           Report& report) {
  MEMPLAN_ASSIGN_OR_RETURN(
      execution.options.lane,
      ParseIndex("lane", flags.lane.value_or("0"), CountLanes(execution.plan)));
  const std::string name =
      Printable(flags.entry.value_or(EntryPointNames(execution.plan)[0]));
  report.options["entry"] = name;
  report.options["lane"] = execution.options.lane;
  auto interface = DescribeEntryPoint(execution.plan, name);
  if (!interface) return WithContext(flags.files[0], interface.takeError());
  return interface;
}

WatchedFile::WatchedFile(std::string path) : path_(std::move(path)) {
  if (!llvm::sys::fs::is_regular_file(path_)) return;
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  llvm::sys::fs::status(descriptor_, first_);
}

WatchedFile::~WatchedFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

llvm::Error WatchedFile::CheckUntouched() const {
  llvm::sys::fs::file_status now;
  if (descriptor_ < 0 ||
      (!llvm::sys::fs::status(descriptor_, now) &&
       now.getSize() == first_.getSize() &&
       now.getLastModificationTime() == first_.getLastModificationTime())) {
    return llvm::Error::success();
  }
  return Changed();
}

llvm::Error WatchedFile::Changed() const {
  return EnvironmentFailure(
      "{0}: it was cut or changed while in use, so there are no results; to "
      "replace it during a run, rename a new file over it",
      path_);
}

}  // namespace memplan
