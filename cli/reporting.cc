#include "cli/reporting.h"

#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "profiler/verify/names.h"
#include "schema/error.h"

namespace memplan {

Summary ReportSummary(const Plan& plan, Report& report) {
  Summary summary = Summarize(plan);
  report.options = OptionsJson(plan);
  AddSummaryJson(plan, summary, report.json);
  llvm::raw_string_ostream text(report.text);
  PrintSummary(plan, summary, text);
  for (const Verdict& verdict : summary.verdicts) {
    if (!verdict.fits()) {
      report.objections.push_back(DescribeVerdict(plan, summary, verdict));
    }
  }
  return summary;
}

void ReportNotes(const std::vector<std::string>& notes, Report& report) {
  llvm::json::Array list;
  for (const std::string& note : notes) {
    const std::string text = Printable(llvm::StringRef(note).rtrim('.').str());
    report.text += "Note: " + text + ".\n";
    list.push_back(text);
  }
  report.json["notes"] = std::move(list);
}

bool ReportFindings(const std::string& path,
                    const std::vector<std::string>& findings, Report& report) {
  report.json["findings"] = llvm::json::Array(findings);
  for (const std::string& finding : findings) {
    report.objections.push_back(Format("{0}: invalid: {1}", path, finding));
  }
  return !findings.empty();
}

}  // namespace memplan
