#include "cli/commands.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"
#include "planner/driver/formats.h"
#include "profiler/report/text.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// ORG/NAME or ORG/NAME@REVISION, and no path, even a mistyped one. The Python
// package fetches such a model, by the same rules.
bool LooksLikeHubName(const std::string& path) {
  const llvm::Regex form(
      "^([[:alnum:]_][[:alnum:]_.-]*)/[[:alnum:]_][[:alnum:]_.-]*(@.+)?$");
  llvm::SmallVector<llvm::StringRef> parts;
  if (llvm::sys::fs::exists(path) || !form.match(path, &parts)) return false;
  return !parts[2].empty() || !(llvm::sys::fs::exists(parts[1]) ||
                                llvm::Regex("[.][a-z][a-z0-9]*$").match(path));
}

}  // namespace

void ReportMisses(const Plan& plan, const Summary& summary, Report& report) {
  for (const Verdict& verdict : summary.verdicts) {
    if (verdict.fits()) continue;
    report.objections.push_back(DescribeVerdict(plan, summary, verdict));
  }
}

Summary ReportSummary(const Plan& plan, Report& report) {
  Summary summary = Summarize(plan);
  report.options = OptionsJson(plan);
  report.ranks = AddSummaryJson(plan, summary, report.json);
  llvm::raw_string_ostream text(report.text);
  PrintSummary(plan, summary, text);
  ReportMisses(plan, summary, report);
  return summary;
}

bool ParseBelow(llvm::StringRef text, double limit, double& value) {
  return !text.trim().empty() && llvm::to_float(text.trim(), value) &&
         value >= 0 && value < limit;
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

llvm::Expected<std::vector<InputFile>> OpenAll(
    const std::vector<std::string>& paths) {
  std::vector<InputFile> files;
  for (const std::string& path : paths) {
    if (LooksLikeHubName(path)) {
      const auto [name, revision] = llvm::StringRef(path).split('@');
      return BadInput(
          "{0}: cannot read it: there is no such file. For a model on the "
          "Hugging Face Hub, use the Python package's `memplan` with "
          "huggingface_hub, or plan the folder that `hf download {1} "
          "config.json{2} --local-dir {1}` makes",
          path, name, revision.empty() ? "" : " --revision " + revision.str());
    }
    MEMPLAN_ASSIGN_OR_RETURN(files.emplace_back(), InputFile::Open(path));
  }
  return files;
}

llvm::Expected<std::vector<std::string>> SourcePaths(
    std::span<const InputFile> inputs) {
  std::vector<std::string> paths;
  for (const InputFile& input : inputs) {
    paths.push_back(input.path());
    MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(input));
    if (format->side_files == nullptr) continue;
    MEMPLAN_ASSIGN_OR_RETURN(const auto data, format->side_files(input));
    llvm::append_range(paths, data);
  }
  return paths;
}

llvm::Expected<Plan> LoadPlan(const InputFile& file) {
  Plan plan;
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(file.path(), ToError(Plan::Load(file.bytes(), plan))));
  return plan;
}

}  // namespace memplan
