#include <algorithm>
#include <array>
#include <utility>

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/output_files.h"
#include "profiler/ranks/job_profile.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "profiler/trace/chrome_trace.h"
#include "runtime/serve/token_inputs.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

bool HasSteps(const Plan& plan, const Interface& interface) {
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const auto* entries = plan.ProgramOfRank(rank).table->entry_points();
    if (entries->Get(interface.entry_points[rank])->steps()->count() > 0)
      return true;
  }
  return false;
}

// The first is the one that --input and --output-dir are for.
llvm::Expected<std::vector<EntryCall>> ChooseCalls(const Flags& flags,
                                                   Execution& execution,
                                                   Report& report) {
  const Plan& plan = execution.plan;
  std::vector<EntryCall> calls(1);
  MEMPLAN_ASSIGN_OR_RETURN(calls[0].interface,
                           ChooseEntryPoint(flags, execution, report));
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  // A decoder's memory does not depend on its tokens.
  if (flags.inputs.empty() && !flags.output_dir && IsPlanOfConfig(plan)) {
    calls[0].inputs = MadeUpInputs(plan, calls[0].interface);
  } else {
    MEMPLAN_ASSIGN_OR_RETURN(calls[0].inputs,
                             LoadInputs(flags, calls[0].interface, execution));
  }
  if (flags.entry) return calls;
  for (const std::string& name : EntryPointNames(plan)) {
    if (name == calls[0].interface.name) continue;
    EntryCall call;
    MEMPLAN_ASSIGN_OR_RETURN(call.interface, DescribeEntryPoint(plan, name));
    if (!HasSteps(plan, call.interface)) continue;
    call.inputs = MadeUpInputs(plan, call.interface);
    calls.push_back(std::move(call));
  }
  if (calls.size() > 1) report.options["entry"] = nullptr;
  return calls;
}

// Sets `job` as the first rank of this process has it.
llvm::Error MeasureRanks(Execution& execution, std::span<const EntryCall> calls,
                         std::span<const uint32_t> detailed_ranks,
                         JobProfile& job) {
  const auto measure = [&](Peers& peers) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(JobProfile measured,
                             MeasureJob(execution.plan, execution.options,
                                        calls, detailed_ranks, peers));
    if (peers.rank() == execution.ranks.numbers()[0]) job = std::move(measured);
    return llvm::Error::success();
  };
  return llvm::handleErrors(
      WatchingWeights(execution,
                      [&] { return execution.ranks.OnEachRank(measure); }),
      [&](std::unique_ptr<llvm::ErrorInfoBase> info) -> llvm::Error {
        if (info->convertToErrorCode() != kPlanAtFault)
          return {std::move(info)};
        job = {.findings = {info->message()}};
        return llvm::Error::success();
      });
}

llvm::Error StageTrace(const Flags& flags, const Plan& plan, uint32_t rank,
                       const Profile& profile, OutputFiles& files,
                       Report& report) {
  if (!flags.trace) return llvm::Error::success();
  report.json["trace"] = Printable(*flags.trace);
  report.text += Format("{0}: open it at https://ui.perfetto.dev\n",
                        Printable(*flags.trace));
  return files.Write(
      *flags.trace,
      [&](llvm::raw_ostream& out) {
        WriteChromeTrace(plan, rank, profile, out);
        return llvm::Error::success();
      },
      Product::kTrace);
}

Summary SummarizeJob(const Execution& execution, const JobProfile& job) {
  std::vector<MeasuredOverhead> measured(job.ranks.size());
  for (size_t rank = 0; rank < measured.size(); ++rank) {
    MeasuredOverhead& most = measured[rank];
    for (const Profile& call : job.ranks[rank].calls) {
      most.workspace_bytes =
          std::max(most.workspace_bytes, call.workspace_bytes);
      if (!call.device) continue;
      most.library_bytes =
          std::max(most.library_bytes, call.device->library_bytes());
    }
  }
  return SummarizeRun(execution.plan, execution.options.device->name(),
                      measured);
}

}  // namespace

llvm::Error ProfileCommand(const Flags& flags, Execution& execution,
                           Report& report) {
  const Plan& plan = execution.plan;
  Summary summary = Summarize(plan);
  MEMPLAN_ASSIGN_OR_RETURN(const uint32_t rank, ChooseRank(flags, summary));
  MEMPLAN_ASSIGN_OR_RETURN(const auto calls,
                           ChooseCalls(flags, execution, report));
  JobProfile job;
  MEMPLAN_RETURN_IF_ERROR(WithContext(
      flags.files[0], MeasureRanks(execution, calls,
                                   std::array{summary.peak_rank, rank}, job)));
  const bool faulty = ReportFindings(flags.files[0], job.findings, report);
  if (!execution.ranks.has_rank_zero()) return llvm::Error::success();

  if (!job.ranks.empty()) summary = SummarizeJob(execution, job);
  llvm::json::Array ranks = AddSummaryJson(plan, summary, report.json).All();
  report.json["ranks"] = std::move(ranks);
  OutputFiles files(execution.paths);
  PageOptions page{.rank = rank, .findings = job.findings};
  // A run that a broken plan cut short has measured nothing. Any other is
  // shown, since it helps to understand a fault.
  if (!job.ranks.empty()) {
    AddJobProfileJson(summary, calls, job, report.json);
    llvm::raw_string_ostream text(report.text);
    PrintJobProfile(summary, calls, job, rank, text);
    PrintVerdicts(plan, summary, text);
    ReportMisses(plan, summary, report);
    const size_t call = job.ranks[rank].Fullest();
    const Profile& profile = job.ranks[rank].calls[call];
    MEMPLAN_RETURN_IF_ERROR(
        StageTrace(flags, plan, rank, profile, files, report));
    page.measured = {calls[call].interface.entry_points[rank],
                     profile.measured_bytes, profile.measured_live_bytes};
  }
  MEMPLAN_RETURN_IF_ERROR(StagePage(flags, plan, page, files, report));
  if (!faulty && flags.output_dir) {
    MEMPLAN_RETURN_IF_ERROR(WriteOutputs(
        execution, calls[0].interface, job.outputs, *flags.output_dir, report));
  }
  return files.Commit();
}

}  // namespace memplan
