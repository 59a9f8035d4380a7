#include "profiler/measure/profile.h"

#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/output_files.h"
#include "cli/page_file.h"
#include "cli/reporting.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "profiler/trace/chrome_trace.h"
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
  OutputFiles files(execution.paths);
  // Also of a faulty plan, which it helps to understand.
  if (flags.trace && profile->completed) {
    MEMPLAN_RETURN_IF_ERROR(
        files.Write(*flags.trace, [&](llvm::raw_ostream& out) {
          WriteChromeTrace(execution.plan, execution.options.rank, *profile,
                           out);
          return llvm::Error::success();
        }));
    report.json["trace"] = Printable(*flags.trace);
    report.text += Format("{0}: open it at https://ui.perfetto.dev\n",
                          Printable(*flags.trace));
  }
  PageOptions page{.rank = execution.options.rank,
                   .findings = profile->findings};
  if (profile->completed) {
    page.measured = {execution.options.entry_point, profile->measured_bytes,
                     profile->measured_live_bytes};
  }
  MEMPLAN_RETURN_IF_ERROR(
      StagePage(flags, execution.plan, page, files, report));
  if (!ReportFindings(flags.files[0], profile->findings, report) &&
      flags.output_dir) {
    MEMPLAN_RETURN_IF_ERROR(
        WriteOutputs(execution, profile->outputs, *flags.output_dir, report));
  }
  return files.Commit();
}

}  // namespace memplan
