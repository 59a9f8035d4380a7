#include <algorithm>

#include "cli/commands.h"
#include "cli/output_files.h"
#include "llvm/Support/FileSystem.h"
#include "planner/driver/host_apply.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

std::string DescribeOutcome(const Applied& applied, const std::string& path) {
  if (applied.applied_bytes != applied.host_bytes) {
    return Format("Wrote {0}: the host needs {1:N} bytes in place of {2:N}.\n",
                  path, applied.applied_bytes, applied.host_bytes);
  }
  return Format("Wrote {0}{1}: the host needs {2:N} bytes, as before.\n", path,
                applied.file ? "" : " unchanged", applied.host_bytes);
}

// The verdicts are on our placement, which the host cannot always be given.
void JudgeExcess(const Applied& applied, const Summary& summary,
                 Report& report) {
  const int64_t excess =
      applied.applied_bytes - applied.planned.layouts[0].applied_bytes.value();
  int64_t shortfall = 0;
  for (const Verdict& verdict : summary.verdicts) {
    const int64_t needed = verdict.needed_bytes + excess;
    if (needed <= verdict.allowed_bytes) continue;
    shortfall = std::max(shortfall, needed - verdict.allowed_bytes);
    report.objections.push_back(
        Format("Does not fit: the host places some tensors by itself, and so "
               "needs {0:N} bytes, against a limit of {1:N}",
               needed, verdict.allowed_bytes));
  }
  report.json["shortfall_bytes"] = shortfall;
}

llvm::Error WriteApplied(const InputFile& input, std::string_view written,
                         const std::string& path) {
  // The output may be the input, which stays mapped until it is replaced.
  const bool in_place = llvm::sys::fs::equivalent(path, input.path());
  bool same_model = in_place;
  if (!in_place && llvm::sys::fs::is_regular_file(path)) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFile old, InputFile::Open(path));
    same_model = old.text() == written || old.text() == input.text();
  }
  OutputFiles files({});
  MEMPLAN_RETURN_IF_ERROR(files.Write(
      path,
      [&](llvm::raw_ostream& out) {
        out << written;
        return llvm::Error::success();
      },
      same_model ? Product::kLossless : Product::kApplied));
  MEMPLAN_RETURN_IF_ERROR(files.Commit());
  // In place, it may be the only copy, and stays the user's.
  if (!in_place) MarkAsApplied(path, written);
  return llvm::Error::success();
}

}  // namespace

llvm::Error ApplyCommand(const Flags& flags, Report& report) {
  PlanOptions options = ToPlanOptions(flags.planning);
  options.observer = flags.caller.observer;
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file,
                           InputFile::Open(flags.files[0]));
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
  if (format->host == nullptr) {
    return BadInput("{0}: only {1} files can carry a plan; see `memplan plan`",
                    file.path(), ListHostFormats());
  }
  llvm::Expected<Applied> applied =
      ApplyToHostFile(*format, file.bytes(), options);
  if (!applied) return WithContext(file.path(), applied.takeError());
  if (ReportFindings(file.path(), applied->planned.findings, report)) {
    return llvm::Error::success();
  }
  const Summary summary = ReportSummary(applied->planned.plan, report);
  if (summary.fits()) JudgeExcess(*applied, summary, report);
  const bool fits = report.objections.empty();
  ReportNotes(applied->planned.notes, report);
  report.json["applied_bytes"] = applied->applied_bytes;
  report.json["changed"] = fits && applied->file.has_value();
  if (!fits) return llvm::Error::success();

  const std::string_view written = applied->file ? *applied->file : file.text();
  MEMPLAN_RETURN_IF_ERROR(WriteApplied(file, written, *flags.output));
  report.text += DescribeOutcome(*applied, *flags.output);
  return llvm::Error::success();
}

}  // namespace memplan
