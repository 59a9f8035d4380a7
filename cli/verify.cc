#include <utility>

#include "cli/commands.h"
#include "planner/driver/formats.h"
#include "planner/driver/host_apply.h"
#include "planner/driver/host_needs.h"
#include "planner/driver/provenance.h"
#include "profiler/report/host_text.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error Judge(const Flags& flags, const PlanOptions& options,
                  const Plan& plan, std::vector<std::string> findings,
                  Report& report) {
  if (!flags.models.empty()) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto models, OpenAll(flags.models));
    MEMPLAN_ASSIGN_OR_RETURN(const auto differences,
                             CompareWithModels(plan, models, options));
    findings.insert(findings.begin(), differences.begin(), differences.end());
  }
  const Summary summary = Summarize(plan);
  report.options = OptionsJson(plan);
  report.ranks = AddSummaryJson(plan, summary, report.json);
  report.json["valid"] = findings.empty();
  if (!ReportFindings(flags.files[0], findings, report)) {
    const RankSummary& rank = summary.peak();
    const size_t pools =
        plan.ProgramOfRank(summary.peak_rank).table->pools()->size();
    llvm::raw_string_ostream text(report.text);
    text << flags.files[0] << " is valid"
         << (flags.models.empty() ? "" : " and belongs to the model");
    if (rank.needs.empty()) {
      text << Format(
          ": {0} {1} ({2:N} bytes).\n",
          pools > 1 ? Format("{0:N} arenas that total", pools) : "an arena of",
          FormatBytes(rank.arena_bytes), rank.arena_bytes);
    } else {
      text << ".\n";
      PrintNeedHeadline(plan, rank, text);
      text << Format("Of that, the planned tensors take {0:N} bytes.\n",
                     rank.arena_bytes);
    }
  }
  return llvm::Error::success();
}

// A host's file may lack a plan only if `apply` would give it none. With a
// target, what keeps the host from running it there is a fault.
llvm::Error AuditOnHost(const InputFormat& format, const InputFile& file,
                        const PlanOptions& options, Audit& audit) {
  PlanOptions on_host = {.alignment = options.alignment,
                         .target = options.target};
  MEMPLAN_RETURN_IF_ERROR(CheckOptionsFor(format, /*ranks=*/1, on_host));
  on_host = WithDefaults(format, std::move(on_host));
  if (!audit.has_plan) {
    MEMPLAN_ASSIGN_OR_RETURN(const Applied applied,
                             PlanForHost(format, file.bytes(), on_host));
    if (applied.file) {
      return BadInput(
          "it carries no plan, so its host makes one at load; add ours with "
          "`memplan apply`");
    }
    audit.notes.emplace_back(
        "it carries no plan, and memplan has none better than its host's");
  }
  const std::span<const std::byte> files[] = {file.bytes()};
  MEMPLAN_ASSIGN_OR_RETURN(auto needs, HostNeeds(format, files, on_host));
  if (on_host.target) audit.findings = needs.front().refusals;
  MEMPLAN_ASSIGN_OR_RETURN(
      audit.planned, WithHostNeeds(std::move(audit.planned).value(), files,
                                   std::move(needs), on_host));
  return llvm::Error::success();
}

}  // namespace

llvm::Error VerifyCommand(const Flags& flags, Report& report) {
  const PlanOptions options = ToPlanOptions(flags.planning);
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file,
                           InputFile::Open(flags.files[0]));
  MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(file));
  if (!format->holds_offsets()) {
    return BadInput(
        "{0}: a model holds no placement; use `memplan verify PLAN --model "
        "{0}`",
        file.path());
  }
  if (options.target && (format->host == nullptr || !flags.models.empty())) {
    return BadInput(
        "--target is for a .tflite file, without --model; a plan records its "
        "own");
  }
  for (const auto& [key, items] : flags.planning) {
    // A list or a host's file is checked against the alignment.
    if (!flags.models.empty() || key == "alignment" || key == "target")
      continue;
    return BadInput("--{0} says how to read a model: add --model",
                    FindOption(key)->flag);
  }
  MEMPLAN_ASSIGN_OR_RETURN(Audit audit, AuditFile(file, options.alignment));
  if (format->host != nullptr && audit.findings.empty()) {
    MEMPLAN_RETURN_IF_ERROR(
        WithContext(file.path(), AuditOnHost(*format, file, options, audit)));
  }
  if (audit.planned) {
    MEMPLAN_RETURN_IF_ERROR(
        Judge(flags, options, audit.planned->plan, audit.findings, report));
  } else {
    report.json["valid"] = !ReportFindings(file.path(), audit.findings, report);
  }
  if (format->host != nullptr) ReportNotes(audit.notes, report);
  return llvm::Error::success();
}

}  // namespace memplan
