#include "cli/reporting.h"

#include "llvm/Support/Path.h"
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

llvm::Expected<uint32_t> ParseIndex(const char* noun, llvm::StringRef text,
                                    size_t count) {
  uint32_t index = 0;
  if (!text.trim().getAsInteger(10, index) && index < count) return index;
  return BadInput("--{0} '{1}' is not one of the plan's: it has {2}", noun,
                  text,
                  count == 1 ? Format("only {0} 0", noun)
                             : Format("{0}s 0 to {1}", noun, count - 1));
}

llvm::Expected<uint32_t> ChooseRank(const Flags& flags,
                                    const Summary& summary) {
  if (!flags.rank) return summary.peak_rank;
  return ParseIndex("rank", *flags.rank, summary.ranks.size());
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

llvm::Error StagePage(const Flags& flags, const Plan& plan, PageOptions options,
                      OutputFiles& files, Report& report) {
  if (!flags.html) return llvm::Error::success();
  // Pages get passed around, and the folder is nobody else's business.
  options.title = llvm::sys::path::filename(flags.files[0]).str();
  report.json["html"] = Printable(*flags.html);
  report.text += Printable(*flags.html) + ": open it in a browser\n";
  return files.Write(*flags.html, [&](llvm::raw_ostream& out) {
    return WritePage(plan, options, out);
  });
}

}  // namespace memplan
