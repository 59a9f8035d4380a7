#include "planner/driver/fit.h"

#include "cli/commands.h"
#include "profiler/report/fit.h"
#include "schema/support/error.h"

namespace memplan {

llvm::Error FitCommand(const Flags& flags, Report& report) {
  const PlanOptions options = ToPlanOptions(flags.planning);
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  MEMPLAN_ASSIGN_OR_RETURN(const Fitted fitted,
                           Fit(inputs, flags.vary.value(), options));
  FitResult result{.dimension = fitted.dimension, .refusal = fitted.refusal};
  const auto judged = [&](const Trial& trial) {
    return FitPoint{trial.value, trial.planned.plan,
                    Summarize(trial.planned.plan, {options.capacity})};
  };
  if (fitted.largest) result.largest = judged(*fitted.largest);
  if (fitted.next) result.next = judged(*fitted.next);

  const Trial& shown = fitted.largest ? *fitted.largest : fitted.next.value();
  if (ReportFindings(inputs[0].path(), shown.planned.findings, report)) {
    return llvm::Error::success();
  }
  report.options = OptionsJson(shown.planned.plan);
  report.options["capacity"] = options.capacity.value();
  report.options["vary"] = fitted.dimension;
  report.ranks = AddFitJson(result, report.json);
  report.json["trials"] = fitted.trials;
  llvm::raw_string_ostream text(report.text);
  PrintFit(result, text);
  ReportNotes(shown.planned.notes, report);
  if (!fitted.largest) report.objections.push_back(DescribeMiss(result));
  return llvm::Error::success();
}

}  // namespace memplan
