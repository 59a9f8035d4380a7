#include "profiler/measure/profile.h"

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/reporting.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {

llvm::Error ProfileCommand(const Flags& flags, Report& report) {
  MEMPLAN_ASSIGN_OR_RETURN(const Execution execution,
                           LoadExecution(flags, report));
  llvm::Expected<Profile> profile =
      MeasurePlan(execution.plan, execution.options, execution.inputs);
  if (!profile) return WithContext(flags.files[0], profile.takeError());
  const Summary summary = Summarize(execution.plan);
  AddSummaryJson(execution.plan, summary, report.json);
  // A run that a broken plan cut short has measured nothing.
  if (profile->completed) {
    AddProfileJson(*profile, report.json);
    llvm::raw_string_ostream text(report.text);
    PrintProfile(summary.peak(), *profile, text);
  }
  if (ReportFindings(flags.files[0], profile->findings, report) ||
      !flags.output_dir) {
    return llvm::Error::success();
  }
  return WriteOutputs(execution, profile->outputs, *flags.output_dir, report);
}

}  // namespace memplan
