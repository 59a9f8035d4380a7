#include "cli/execution.h"

#include <cmath>
#include <mutex>
#include <set>
#include <utility>

#include "cli/arguments.h"
#include "cli/reporting.h"
#include "llvm/ADT/StringExtras.h"
#include "profiler/report/json.h"
#include "runtime/comm/launch.h"
#include "runtime/loader/loader.h"
#include "schema/digest.h"
#include "schema/error.h"
#include "schema/weights_stamp.h"

namespace memplan {
namespace {

llvm::Error CheckRunnable(const Plan& plan, const Program& program) {
  if (program.is_buffer_list()) {
    return BadInput("this plan places a buffer list, which has nothing to run");
  }
  const Names names(plan, program);
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    if (program.steps[i].op() != Op::kOpaque) continue;
    if (names.Operator(i).starts_with("memplan.")) {
      return BadInput(
          "{0}: quantised weights and caches are sized for planning, and "
          "memplan has no kernel to run them; plan the model unquantised to "
          "run it",
          names.Step(i));
    }
    return ToError({Code::kNoKernel, "memplan has no kernel for it", i},
                   &names);
  }
  return llvm::Error::success();
}

llvm::Error CheckRunnable(const Plan& plan) {
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    MEMPLAN_RETURN_IF_ERROR(CheckRunnable(plan, plan.program(i)));
  }
  return llvm::Error::success();
}

// The runtime trusts the file's header; a command can afford to read it all.
llvm::Error FindWeights(const Plan& plan, const InputFile& file,
                        std::span<const std::byte>& data) {
  MEMPLAN_RETURN_IF_ERROR(ToError(plan.FindWeights(file.bytes(), data)));
  Digest digest;
  digest.AddBytes(file.text().substr(file.text().size() - data.size()));
  const WeightsStamp stamp(plan.root().weights()->layout_digest(),
                           digest.value());
  if (file.text().substr(kWeightsLengthBytes).starts_with(stamp.text())) {
    return llvm::Error::success();
  }
  return ToError({Code::kWrongWeights,
                  "the weights have changed since they were written"});
}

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
  if (flags.timeout && (!llvm::to_float(llvm::StringRef(*flags.timeout).trim(),
                                        options.timeout_seconds) ||
                        !std::isfinite(options.timeout_seconds) ||
                        options.timeout_seconds <= 0)) {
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
                          llvm::function_ref<llvm::Error(Execution&)> work) {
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
  MEMPLAN_ASSIGN_OR_RETURN(Team team, Team::Open(plan, world));
  report.json["transport"] = std::string(team.transport_name());
  Execution execution{.plan = plan,
                      .team = team,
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
  if (!outcome) outcome = work(execution);
  ReportNotes({warnings.begin(), warnings.end()}, report);
  return team.End(std::move(outcome));
}

llvm::Error LoadWeights(const Flags& flags, Execution& execution) {
  if (!flags.weights) {
    if (execution.plan.root().weights()->data_bytes() == 0)
      return llvm::Error::success();
    return BadInput(
        "{0}: this plan needs --weights FILE, which `memplan plan MODEL -o "
        "PLAN "
        "--weights-out FILE` writes",
        flags.files[0]);
  }
  execution.paths.push_back(*flags.weights);
  const WatchedFile& watch = execution.weights_watch.emplace(*flags.weights);
  execution.options.check_weights = [&watch] { return watch.CheckUntouched(); };
  MEMPLAN_ASSIGN_OR_RETURN(execution.weights_file,
                           InputFile::Open(*flags.weights));
  return UnlessWeightsChanged(
      execution, WithContext(*flags.weights,
                             FindWeights(execution.plan, execution.weights_file,
                                         execution.options.weights)));
}

llvm::Error RunRanks(Execution& execution,
                     llvm::function_ref<llvm::Error(Peers&)> work) {
  Team& team = execution.team;
  if (llvm::Error error = team.OnEachRank(work)) {
    return UnlessWeightsChanged(execution, std::move(error));
  }
  if (!execution.weights_watch) return llvm::Error::success();
  return team.OnEachRank([&](Peers& peers) -> llvm::Error {
    if (peers.rank() == team.ranks()[0]) {
      MEMPLAN_RETURN_IF_ERROR(execution.weights_watch->CheckUntouched());
      // A writer may keep the file's time, or put it back.
      std::span<const std::byte> data;
      if (llvm::errorToBool(
              FindWeights(execution.plan, execution.weights_file, data))) {
        return execution.weights_watch->Changed();
      }
    }
    return MeetPeers(&peers);
  });
}

llvm::Expected<Interface> ChooseEntryPoint(const Flags& flags,
                                           Execution& execution,
                                           Report& report) {
  const int64_t lanes = CountLanes(execution.plan);
  int64_t& lane = execution.options.lane;
  if (flags.lane &&
      (llvm::StringRef(*flags.lane).trim().getAsInteger(10, lane) || lane < 0 ||
       lane >= lanes)) {
    return BadInput(
        "--lane '{0}' is not one of the plan's: it has {1}", *flags.lane,
        lanes == 1 ? "only lane 0" : Format("lanes 0 to {0}", lanes - 1));
  }
  const std::string name =
      Printable(flags.entry.value_or(EntryPointNames(execution.plan)[0]));
  report.options["entry"] = name;
  report.options["lane"] = lane;
  auto interface = DescribeEntryPoint(execution.plan, name);
  if (!interface) return WithContext(flags.files[0], interface.takeError());
  return interface;
}

}  // namespace memplan
