#include <cmath>
#include <cstdlib>
#include <functional>
#include <utility>

#include "cli/arguments.h"
#include "cli/baseline_options.h"
#include "cli/commands.h"
#include "cli/output_files.h"
#include "cli/reporting.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "profiler/gate/baseline_file.h"
#include "profiler/gate/gate_report.h"
#include "profiler/report/json.h"
#include "profiler/report/scope.h"
#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {
namespace {

// Not opened as a file, which would replace one that the shell has opened.
constexpr const char* kStdoutPath = "/dev/stdout";

llvm::Error RefuseCheckUsage(const Flags& flags) {
  if (flags.time_limit) {
    return BadInput(
        "check refuses --time-limit, since its answer would depend on the "
        "machine's speed; leave it out");
  }
  if (!flags.baseline && (flags.update || flags.tolerance)) {
    return BadInput("{0} needs --baseline FILE",
                    flags.update ? "--update" : "--tolerance");
  }
  if (!flags.baseline && !flags.capacity) {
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
    if (!text.empty() && llvm::to_float(text.rtrim(), tolerance.percent) &&
        std::isfinite(tolerance.percent) && tolerance.percent >= 0) {
      return tolerance;
    }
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
    return CaptureBaseline(plan);
  }
  llvm::Expected<Baseline> baseline = ReadBaselineJson(file.text());
  if (!baseline) return WithContext(path, baseline.takeError());
  return std::move(*baseline);
}

void JudgeLimits(const Plan& plan, const Summary& summary, GateResult& result) {
  for (const Verdict& verdict : summary.verdicts) {
    constexpr const char* kNames[] = {"arena budget", "capacity", "pool "};
    result.conditions.push_back(
        {kNames[static_cast<size_t>(verdict.limit)] + verdict.pool,
         verdict.fits(), DescribeVerdict(plan, summary, verdict)});
  }
}

// The model without the limits among `options`.
llvm::Expected<Baseline> CaptureUnlimited(std::span<const InputFile> inputs,
                                          const Flags& flags,
                                          llvm::json::Object options) {
  for (const char* key : {"arena_budget", "capacity", "max_allocation"}) {
    options.erase(key);
  }
  // Only the lives matter, so no search is needed.
  options["algorithm"] = "greedy";
  std::vector<std::string> ignored;
  MEMPLAN_ASSIGN_OR_RETURN(
      const Planned plain,
      PlanLikeBaseline(inputs, {.baseline = flags.baseline}, options, ignored));
  return CaptureBaseline(plain.plan);
}

// Rewrites may have removed the very buffers to blame. The model is then
// explained as given or, if only the new plan needed a budget's rewrites,
// without its limits.
llvm::Error ExplainGrowth(std::span<const InputFile> inputs, const Flags& flags,
                          const Baseline& before, const Baseline& now,
                          GateResult& result) {
  const auto rewritten = [](const Baseline& baseline) {
    return llvm::any_of(baseline.runs, [](const RankBaseline& rank) {
      return rank.rewritten_bytes > 0;
    });
  };
  if (llvm::none_of(result.figures, std::mem_fn(&FigureChange::regressed))) {
    return llvm::Error::success();
  }
  std::optional<Baseline> exported;
  if (RewritesHideRegression(result)) {
    llvm::json::Object as_given = now.options;
    as_given["as_given"] = true;
    as_given.erase("arena_budget_min");
    MEMPLAN_ASSIGN_OR_RETURN(
        exported, CaptureUnlimited(inputs, flags, std::move(as_given)));
  }
  std::optional<Baseline> plain;
  if (!rewritten(before) && rewritten(now)) {
    MEMPLAN_ASSIGN_OR_RETURN(plain,
                             CaptureUnlimited(inputs, flags, now.options));
  }
  ExplainRegressions(before, plain ? *plain : now, exported ? *exported : now,
                     result);
  return llvm::Error::success();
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
  return files.Write(*path, [&](llvm::raw_ostream& out) -> llvm::Error {
    // All the commands of a GitHub step share this file.
    const char* const summary = std::getenv("GITHUB_STEP_SUMMARY");
    if (summary != nullptr && llvm::sys::fs::equivalent(*path, summary) &&
        llvm::sys::fs::is_regular_file(*path)) {
      MEMPLAN_ASSIGN_OR_RETURN(const InputFile earlier, InputFile::Open(*path));
      if (!earlier.text().empty()) out << earlier.text() << '\n';
    }
    print(result, out);
    return llvm::Error::success();
  });
}

llvm::Error WriteCheckFiles(const Flags& flags,
                            std::span<const InputFile> inputs,
                            const Planned& planned, const Baseline& now,
                            const GateResult& result, Report& report) {
  if (!result.updated && !flags.markdown && !flags.junit) {
    return llvm::Error::success();
  }
  MEMPLAN_ASSIGN_OR_RETURN(auto sources, SourcePaths(inputs));
  if (flags.baseline && !result.updated) sources.push_back(*flags.baseline);
  OutputFiles files(std::move(sources));
  if (result.updated) {
    const std::string& path = *flags.baseline;
    MEMPLAN_RETURN_IF_ERROR(files.Write(path, [&](llvm::raw_ostream& out) {
      if (llvm::sys::path::extension(path).equals_insensitive(".json")) {
        WriteBaselineJson(now, out);
      } else {
        out.write(reinterpret_cast<const char*>(planned.bytes->data()),
                  planned.bytes->size());
      }
      return llvm::Error::success();
    }));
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
  MEMPLAN_ASSIGN_OR_RETURN(const PlanOptions typed, ParsePlanOptions(flags));
  MEMPLAN_ASSIGN_OR_RETURN(const GrowthTolerance tolerance,
                           ParseTolerance(flags.tolerance.value_or("0")));
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  std::optional<Baseline> before;
  if (flags.baseline) {
    MEMPLAN_ASSIGN_OR_RETURN(before, OpenBaseline(flags));
  }
  GateResult result{llvm::join(flags.files, " "), flags.baseline.value_or("")};
  MEMPLAN_ASSIGN_OR_RETURN(
      const Planned planned,
      PlanLikeBaseline(inputs, flags,
                       before ? before->options : llvm::json::Object(),
                       result.notes));
  if (ReportFindings(inputs[0].path(), planned.findings, report)) {
    result.conditions.push_back({"valid plan", false, report.objections[0]});
  }

  for (const std::string& note : planned.notes)
    result.notes.push_back(note + '.');

  const Baseline now = CaptureBaseline(planned.plan);
  const Summary summary = Summarize(planned.plan, typed.capacity);
  result.rank_count = now.CountRanks();
  result.scope = DescribeScope(summary.scope);
  JudgeLimits(planned.plan, summary, result);
  result.updated = flags.update && result.passed();
  if (flags.update && !result.updated) {
    result.notes.emplace_back("The baseline was not written.");
  }
  if (before) {
    CompareFigures(*before, now, tolerance, result);
    MEMPLAN_RETURN_IF_ERROR(ExplainGrowth(inputs, flags, *before, now, result));
  }
  if (!summary.fits() && result.causes.empty()) {
    const uint32_t rank =
        std::ranges::find_if_not(summary.verdicts, &Verdict::fits)->rank;
    result.causes = ListHeldValues(now.OfRank(rank));
    for (GrowthCause& cause : result.causes) cause.ranks = {rank};
  }
  if (!before && result.updated) {
    const RankSummary& peak = summary.peak();
    result.notes.push_back(Format(
        "It records an arena of {0}, weights of {1} and state of {2}{3}.",
        FormatBytes(peak.arena_bytes), FormatBytes(peak.weight_bytes),
        FormatBytes(peak.state_bytes),
        result.rank_count > 1 ? " on the largest rank" : ""));
  }

  report.options = now.options;
  if (typed.capacity) report.options["capacity"] = *typed.capacity;
  report.options["tolerance_bytes"] = tolerance.bytes;
  report.options["tolerance_percent"] = tolerance.percent;
  report.ranks = AddSummaryJson(planned.plan, summary, report.json);
  AddGateJson(result, report.json);
  report.json["baseline_producer"] =
      before ? llvm::json::Value(before->producer) : nullptr;
  report.objections = GateObjections(result);
  llvm::raw_string_ostream text(report.text);
  PrintGateText(result, text);
  return WriteCheckFiles(flags, inputs, planned, now, result, report);
}

}  // namespace memplan
