#include <utility>

#include "cli/commands.h"
#include "planner/driver/formats.h"
#include "profiler/report/columns.h"
#include "profiler/report/inspection.h"
#include "profiler/report/json.h"
#include "profiler/verify/verify.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error Inspect(const Flags& flags, const std::vector<std::string>& sources,
                    const Plan& plan, const std::vector<std::string>& findings,
                    const std::vector<std::string>& notes, Report& report) {
  ReportFindings(flags.files[0], findings, report);
  const Summary summary = ReportSummary(plan, report);
  MEMPLAN_ASSIGN_OR_RETURN(const uint32_t rank, ChooseRank(flags, summary));
  const Inspection inspection = InspectRank(plan, summary.ranks[rank]);
  AddInspectionJson(inspection, report.json);

  // The inspection has the summary at its end.
  report.text.clear();
  ReportNotes(notes, report);
  const std::string notes_text = std::exchange(report.text, "");
  llvm::raw_string_ostream text(report.text);
  PrintInspection(plan, summary, inspection, flags.caller.colour, text);
  text << WrapLines(notes_text);
  OutputFiles files(sources);
  MEMPLAN_RETURN_IF_ERROR(StagePage(
      flags, plan, {.rank = rank, .findings = findings}, files, report));
  return files.Commit();
}

}  // namespace

llvm::Error InspectCommand(const Flags& flags, Report& report) {
  PlanOptions options = ToPlanOptions(flags.planning);
  options.observer = flags.caller.observer;
  options.estimate_smallest = options.estimate_balanced = true;
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(inputs[0]));
  if (!format->is_finished_plan()) {
    MEMPLAN_ASSIGN_OR_RETURN(const Planned planned, PlanFiles(inputs, options));
    MEMPLAN_ASSIGN_OR_RETURN(const auto sources,
                             flags.html ? SourcePaths(inputs) : flags.files);
    return Inspect(flags, sources, planned.plan, planned.findings,
                   planned.notes, report);
  }
  if (inputs.size() > 1 || !flags.planning.empty()) {
    return BadInput(
        "{0}: a plan is inspected alone and as it is; to try planning flags, "
        "inspect the model",
        inputs[0].path());
  }
  MEMPLAN_ASSIGN_OR_RETURN(const Plan plan, LoadPlan(inputs[0]));
  return Inspect(flags, flags.files, plan, Verify(plan), {}, report);
}

}  // namespace memplan
