#include "profiler/verify/verify.h"

#include <utility>

#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/reporting.h"
#include "planner/driver/host.h"
#include "planner/driver/provenance.h"
#include "planner/import/list/buffer_list.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {
namespace {

// With every buffer pinned, planning only writes the placement down.
llvm::Expected<Planned> ReadPlacement(const InputFile& file,
                                      const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(PooledList list,
                           ReadPooledList(file.text(), /*with_uses=*/false));
  for (const Buffer& buffer : list.buffers) {
    if (!buffer.pinned_offset) {
      return BadInput(
          "'{0}' has no offset, so there is no placement to verify; make one "
          "with `memplan plan LIST --buffers PLACED`",
          buffer.name);
    }
  }
  return PlanBufferList(std::move(list), {.algorithm = Algorithm::kNone,
                                          .alignment = options.alignment});
}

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
    const size_t pools =
        plan.ProgramOfRank(summary.peak_rank).table->pools()->size();

    report.text = Format(
        "{0} is valid{1}: {2} {3} ({4:N} bytes).\n", flags.files[0],
        flags.models.empty() ? "" : " and belongs to the model",
        pools > 1 ? Format("{0:N} arenas that total", pools) : "an arena of",
        FormatBytes(summary.peak().arena_bytes), summary.peak().arena_bytes);
  }
  return llvm::Error::success();
}

llvm::Error VerifyHostFile(const Flags& flags, const PlanOptions& options,
                           const HostFormat& format, const InputFile& file,
                           Report& report) {
  llvm::Expected<HostAudit> audit =
      AuditHostFile(format, file.bytes(), options.alignment);
  if (!audit) return WithContext(file.path(), audit.takeError());
  if (!audit->has_plan && audit->findings.empty()) {
    return BadInput(
        "{0}: it carries no plan, so its host makes one at load; add ours with "
        "`memplan apply`",
        file.path());
  }
  if (audit->planned) {
    MEMPLAN_RETURN_IF_ERROR(
        Judge(flags, options, audit->planned->plan, audit->findings, report));
  } else {
    report.json["valid"] =
        !ReportFindings(file.path(), audit->findings, report);
  }
  if (report.objections.empty()) {
    report.text +=
        Format("The host needs {0:N} bytes for it.\n", audit->host_bytes);
  }
  ReportNotes(audit->notes, report);
  return llvm::Error::success();
}

}  // namespace

llvm::Error VerifyCommand(const Flags& flags, Report& report) {
  const PlanOptions options = ToPlanOptions(flags.planning);
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile file,
                           InputFile::Open(flags.files[0]));
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile::Kind kind, file.Classify());
  if (kind == InputFile::Kind::kPt2 || kind == InputFile::Kind::kOnnx ||
      kind == InputFile::Kind::kConfig) {
    return BadInput(
        "{0}: a model holds no placement; use `memplan verify PLAN --model "
        "{0}`",
        file.path());
  }
  for (const auto& [key, items] : flags.planning) {
    // A list or a host's file is checked against the alignment.
    if (!flags.models.empty() || key == "alignment") continue;
    return BadInput("--{0} says how to read a model: add --model",
                    FindOption(key)->flag);
  }
  if (const HostFormat* const format = HostFormatOf(kind)) {
    return VerifyHostFile(flags, options, *format, file, report);
  }
  if (kind == InputFile::Kind::kPlan) {
    if (options.alignment) {
      return BadInput(
          "{0}: a plan records its alignment; --alignment is for a buffer list",
          file.path());
    }
    MEMPLAN_ASSIGN_OR_RETURN(const Plan plan, LoadPlan(file));
    return Judge(flags, options, plan, Verify(plan), report);
  }
  llvm::Expected<Planned> placed = ReadPlacement(file, options);
  if (!placed) return WithContext(file.path(), placed.takeError());
  return Judge(flags, options, placed->plan, placed->findings, report);
}

}  // namespace memplan
