#include "cli/reporting.h"

#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "runtime/session/names.h"
#include "schema/error.h"

namespace memplan {

Summary ReportSummary(const Plan& plan, Report& report) {
  Summary summary = Summarize(plan);
  report.options = OptionsJson(plan);
  report.ranks = AddSummaryJson(plan, summary, report.json);
  llvm::raw_string_ostream text(report.text);
  PrintSummary(plan, summary, text);
  for (const Verdict& verdict : summary.verdicts) {
    if (!verdict.fits()) {
      report.objections.push_back(DescribeVerdict(plan, summary, verdict));
    }
  }
  return summary;
}

llvm::Expected<uint32_t> ChooseRank(const Flags& flags,
                                    const Summary& summary) {
  uint32_t rank = summary.peak_rank;
  if (flags.rank && (llvm::StringRef(*flags.rank).getAsInteger(10, rank) ||
                     rank >= summary.ranks.size())) {
    return BadInput("--rank '{0}' is not one of the plan's: it has {1}",
                    *flags.rank,
                    summary.ranks.size() == 1
                        ? "only rank 0"
                        : Format("ranks 0 to {0}", summary.ranks.size() - 1));
  }
  return rank;
}

void ReportNotes(const std::vector<std::string>& notes, Report& report) {
  llvm::json::Array& list =
      *report.json.try_emplace("notes", llvm::json::Array())
           .first->second.getAsArray();
  for (const std::string& note : notes) {
    const std::string text = Printable(llvm::StringRef(note).rtrim('.').str());
    report.text += "Note: " + text + ".\n";
    list.push_back(text);
  }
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
