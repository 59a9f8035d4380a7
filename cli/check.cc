#include <cmath>
#include <cstdlib>
#include <utility>

#include "cli/commands.h"
#include "cli/output_files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "planner/driver/gate/gate.h"
#include "profiler/gate/baseline.h"
#include "profiler/gate/gate_report.h"
#include "profiler/report/json.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Not opened as a file, which would replace one that the shell has opened.
constexpr const char* kStdoutPath = "/dev/stdout";

llvm::Error RefuseCheckUsage(const Flags& flags) {
  if (flags.planning.contains("time_limit")) {
    return BadInput(
        "check refuses --time-limit, since its answer would depend on the "
        "machine's speed; leave it out");
  }
  if (!flags.baseline && (flags.update || flags.tolerance)) {
    return BadInput("{0} needs --baseline FILE",
                    flags.update ? "--update" : "--tolerance");
  }
  if (!flags.baseline && !flags.planning.contains("capacity")) {
    return BadInput(
        "check needs --baseline FILE, --capacity SIZE or both; `--baseline "
        "memory.json --update` writes a first baseline");
  }
  if (flags.markdown == kStdoutPath && flags.junit == kStdoutPath) {
    return BadInput(
        "only one of --markdown and --junit can go to standard output; "
        "give the other a file");
  }
  return llvm::Error::success();
}

llvm::Expected<GrowthTolerance> ParseTolerance(llvm::StringRef typed) {
  GrowthTolerance tolerance;
  llvm::StringRef text = typed.trim();
  if (text.consume_back("%")) {
    if (ParseBelow(text, INFINITY, tolerance.percent)) return tolerance;
  } else if (text.empty() || llvm::isAlpha(text.back()) ||
             llvm::all_of(text, llvm::isDigit)) {
    MEMPLAN_ASSIGN_OR_RETURN(tolerance.bytes, ParseSize("--tolerance", text));
    return tolerance;
  }
  return BadInput(
      "--tolerance '{0}' is neither a share such as 1% or 0.5% nor a size such "
      "as 4MiB",
      typed);
}

// None if --update is to write the first.
llvm::Expected<std::optional<Baseline>> OpenBaseline(const Flags& flags) {
  const std::string& path = *flags.baseline;
  if (path.empty()) return BadInput("--baseline's path is empty");
  if (llvm::sys::fs::access(path, llvm::sys::fs::AccessMode::Exist) ==
      std::errc::no_such_file_or_directory) {
    if (flags.update) return std::nullopt;
    return BadInput(
        "{0}: there is no such baseline; run again with --update to write it, "
        "and commit it",
        path);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (flags.update && file.text().empty()) return std::nullopt;
  if (LooksLikePlan(file.bytes())) {
    MEMPLAN_ASSIGN_OR_RETURN(const Plan plan, LoadPlan(file));
    return CaptureBaseline(plan, OptionsJson(plan));
  }
  llvm::Expected<Baseline> baseline = ReadBaselineJson(file.text());
  if (!baseline) return WithContext(path, baseline.takeError());
  return std::move(*baseline);
}

llvm::Error WriteGateReport(const std::optional<std::string>& path,
                            void (*print)(const GateResult&,
                                          llvm::raw_ostream&),
                            const GateResult& result, OutputFiles& files,
                            Report& report) {
  if (!path) return llvm::Error::success();
  if (path == kStdoutPath) {
    report.text.clear();
    llvm::raw_string_ostream text(report.text);
    print(result, text);
    return llvm::Error::success();
  }
  // All the commands of a GitHub step share this file.
  const char* const summary = std::getenv("GITHUB_STEP_SUMMARY");
  const bool appends = summary != nullptr &&
                       llvm::sys::fs::equivalent(*path, summary) &&
                       llvm::sys::fs::is_regular_file(*path);
  const auto write = [&](llvm::raw_ostream& out) -> llvm::Error {
    if (appends) {
      MEMPLAN_ASSIGN_OR_RETURN(const InputFile earlier, InputFile::Open(*path));
      if (!earlier.text().empty()) out << earlier.text() << '\n';
    }
    print(result, out);
    return llvm::Error::success();
  };
  return files.Write(*path, write,
                     appends ? Product::kLossless : Product::kOther);
}

llvm::Error WriteCheckFiles(const Flags& flags,
                            std::span<const InputFile> inputs,
                            const GateRun& run, Report& report) {
  const GateResult& result = run.result;
  if (!result.updated && !flags.markdown && !flags.junit) {
    return llvm::Error::success();
  }
  MEMPLAN_ASSIGN_OR_RETURN(auto sources, SourcePaths(inputs));
  if (flags.baseline && !result.updated) sources.push_back(*flags.baseline);
  OutputFiles files(std::move(sources));
  if (result.updated) {
    const std::string& path = *flags.baseline;
    const auto write = [&](llvm::raw_ostream& out) {
      if (llvm::sys::path::extension(path).equals_insensitive(".json")) {
        WriteBaselineJson(run.baseline, out);
      } else {
        out << run.planned.file();
      }
      return llvm::Error::success();
    };
    MEMPLAN_RETURN_IF_ERROR(files.Write(path, write, Product::kBaseline));
  }
  MEMPLAN_RETURN_IF_ERROR(WriteGateReport(flags.markdown, PrintGateMarkdown,
                                          result, files, report));
  MEMPLAN_RETURN_IF_ERROR(
      WriteGateReport(flags.junit, PrintGateJunit, result, files, report));
  return files.Commit();
}

}  // namespace

llvm::Error CheckCommand(const Flags& flags, Report& report) {
  MEMPLAN_RETURN_IF_ERROR(RefuseCheckUsage(flags));
  MEMPLAN_ASSIGN_OR_RETURN(const GrowthTolerance tolerance,
                           ParseTolerance(flags.tolerance.value_or("0")));
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  std::optional<Baseline> before;
  if (flags.baseline) {
    MEMPLAN_ASSIGN_OR_RETURN(before, OpenBaseline(flags));
  }
  const char* const name = std::getenv("MEMPLAN_MODEL_NAME");
  MEMPLAN_ASSIGN_OR_RETURN(
      const GateRun run,
      RunGate(inputs, before,
              {name != nullptr ? name : llvm::join(flags.files, " "),
               flags.baseline.value_or(""), flags.planning, tolerance,
               flags.update}));
  ReportFindings(inputs[0].path(), run.planned.findings, report);
  report.options = run.baseline.options;
  if (const auto capacity = ToPlanOptions(flags.planning).capacity) {
    report.options["capacity"] = *capacity;
  }
  report.options["tolerance_bytes"] = tolerance.bytes;
  report.options["tolerance_percent"] = tolerance.percent;
  report.ranks = AddSummaryJson(run.planned.plan, run.summary, report.json);
  AddGateJson(run.result, report.json);
  report.json["baseline_producer"] =
      before ? llvm::json::Value(before->producer) : nullptr;
  report.objections = GateObjections(run.result);
  llvm::raw_string_ostream text(report.text);
  PrintGateText(run.result, text);
  return WriteCheckFiles(flags, inputs, run, report);
}

}  // namespace memplan
