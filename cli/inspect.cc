#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/reporting.h"
#include "cli/search_watch.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "profiler/verify/verify.h"
#include "schema/error.h"

namespace memplan {
namespace {

void Inspect(const InputFile& file, const Plan& plan,
             const std::vector<std::string>& findings,
             const std::vector<std::string>& notes, Report& report) {
  ReportFindings(file.path(), findings, report);
  const Peak peak = ExplainPeak(plan, ReportSummary(plan, report).peak_rank);
  ReportNotes(notes, report);
  AddPeakJson(peak, report.json);
  llvm::raw_string_ostream text(report.text);
  PrintPeak(peak, text);
}

}  // namespace

llvm::Error InspectCommand(const Flags& flags, Report& report) {
  MEMPLAN_ASSIGN_OR_RETURN(PlanOptions options, ParsePlanOptions(flags));
  SearchWatch watch;
  options.observer = &watch;
  options.estimate_smallest = true;
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile::Kind kind, inputs[0].Classify());
  if (kind != InputFile::Kind::kPlan) {
    MEMPLAN_ASSIGN_OR_RETURN(const Planned planned, PlanFiles(inputs, options));
    Inspect(inputs[0], planned.plan, planned.findings, planned.notes, report);
    return llvm::Error::success();
  }
  if (inputs.size() > 1 || HasPlanningFlags(flags)) {
    return BadInput(
        "{0}: a plan is inspected alone and as it is; to try planning flags, "
        "inspect the model",
        inputs[0].path());
  }
  MEMPLAN_ASSIGN_OR_RETURN(const Plan plan, LoadPlan(inputs[0]));
  Inspect(inputs[0], plan, Verify(plan), {}, report);
  return llvm::Error::success();
}

}  // namespace memplan
