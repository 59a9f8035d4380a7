#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "cli/commands.h"
#include "cli/output_files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "planner/driver/host_apply.h"
#include "profiler/report/columns.h"
#include "profiler/report/text.h"
#include "runtime/session/names.h"
#include "schema/hosts.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The method of MicroMutableOpResolver: AddConv2D() for CONV_2D.
std::string ResolverCall(llvm::StringRef name) {
  std::string call = "Add";
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '_') continue;
    call +=
        i > 0 && llvm::isAlpha(name[i - 1]) ? llvm::toLower(name[i]) : name[i];
  }
  return call + "()";
}

void AddChangesJson(const Applied& applied, const RankSummary& rank,
                    int64_t added_bytes, llvm::json::Object& json) {
  llvm::json::Array targets;
  for (size_t i = 0; i < rank.needs.size(); ++i) {
    const TargetNeed& need = rank.needs[i];
    targets.push_back(llvm::json::Object{
        {"target",
         need.target.empty() ? llvm::json::Value(nullptr) : need.target},
        {"before_bytes", applied.old_needs[i].bytes},
        {"after_bytes", need.bytes}});
  }
  llvm::json::Array operators;
  for (const std::string& name : applied.rewritten.new_operators) {
    operators.push_back(
        llvm::json::Object{{"name", name}, {"resolver", ResolverCall(name)}});
  }
  llvm::json::Array changes;
  for (const std::string& change : applied.rewritten.changes) {
    changes.push_back(Printable(change));
  }
  const std::string& held_by = applied.rewritten.held_by;
  json["targets"] = std::move(targets);
  json["changes"] = std::move(changes);
  json["new_operators"] = std::move(operators);
  json["extra_flops_ratio"] = applied.rewritten.extra_flops_ratio;
  json["added_flash_bytes"] = added_bytes;
  json["held_by"] =
      held_by.empty() ? llvm::json::Value(nullptr) : Printable(held_by);
}

std::string AsSentence(llvm::StringRef text) {
  return Printable(text.rtrim('.').str()) + '.';
}

std::string DescribeChanges(const Applied& applied, const RankSummary& rank,
                            int64_t added_bytes) {
  std::string text;
  if (rank.needs.size() > 1) {
    text +=
        Format("\n{0,-14}{1,14}{2,14}\n", "tensor arena", "before", "after");
    for (size_t i = 0; i < rank.needs.size(); ++i) {
      text += Format("{0,-14}{1,14:N}{2,14:N}\n", rank.needs[i].target,
                     applied.old_needs[i].bytes, rank.needs[i].bytes);
    }
  }
  const RewrittenModel& rewritten = applied.rewritten;
  if (rewritten.changes.empty()) return text;
  text += "\nThe model is rewritten, and gives the same results:\n";
  for (const std::string& change : rewritten.changes) {
    text += WrapLines("  " + AsSentence(change) + '\n');
  }
  text += Format(
      "That adds {0:P1} to its arithmetic, and {1} {2:N} bytes of flash.\n",
      rewritten.extra_flops_ratio, added_bytes < 0 ? "saves" : "takes another",
      std::abs(added_bytes));
  std::vector<std::string> calls;
  for (const std::string& name : rewritten.new_operators) {
    calls.push_back(ResolverCall(name));
  }
  if (calls.empty()) return text;
  return text +
         WrapLines(Format(
             "Firmware must now also call {0} on its MicroMutableOpResolver, "
             "and count {1} more in that class's size.\n",
             llvm::join(calls, ", "), calls.size()));
}

std::string DescribeOutcome(const Applied& applied, const HostTraits& host,
                            const RankSummary& rank, const std::string& path) {
  const char* const unchanged = applied.file ? "" : " unchanged";
  if (const std::string refusals = ListRefusals(rank.needs);
      !refusals.empty()) {
    return Format(
        "Wrote {0}{1}, but {2} cannot run it in any amount of memory: {3}.\n",
        path, unchanged, host.title, refusals);
  }
  const int64_t before =
      std::ranges::max_element(applied.old_needs, {}, &fb::HostNeedT::bytes)
          ->bytes;
  const int64_t after = LargestNeed(rank.needs).bytes;
  return Format(
      "Wrote {0}{1}: {2} needs a {3} of {4:N} bytes{5}.\n", path, unchanged,
      host.title, host.memory, after,
      after == before ? ", as before" : Format(" in place of {0:N}", before));
}

// What a budget that is missed, or `min`, has to add to the verdicts.
void ObjectForBudget(const Applied& applied, const Summary& summary,
                     const PlanOptions& options, Report& report) {
  const RankSummary& rank = summary.peak();
  if (!rank.tensor_arena_bytes || !(options.smallest || options.arena_budget)) {
    return;
  }
  if (const std::string refusals = ListRefusals(rank.needs);
      !refusals.empty()) {
    if (!summary.verdicts.empty()) return;
    report.objections.push_back("No arena is enough for this model: " +
                                refusals);
    return;
  }
  if (std::ranges::none_of(summary.verdicts, [](const Verdict& verdict) {
        return verdict.shortfall_bytes > 0;
      })) {
    return;
  }
  const std::string& held_by = applied.rewritten.held_by;
  report.objections.push_back(
      Format("Nothing is written. The least that memplan reaches is {0:N} "
             "bytes{1}{2}{3}",
             *rank.tensor_arena_bytes, LargestNeed(rank.needs).Where(),
             held_by.empty() ? "" : ". ",
             Printable(llvm::StringRef(held_by).rtrim('.').str())));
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
  ObjectForBudget(*applied, summary, options, report);
  const bool fits = report.objections.empty();
  const std::string_view written = applied->file ? *applied->file : file.text();
  const int64_t added_bytes = std::ssize(written) - std::ssize(file.text());
  ReportNotes(applied->planned.notes, report);
  AddChangesJson(*applied, summary.peak(), added_bytes, report.json);
  report.json["changed"] = fits && applied->file.has_value();
  if (!fits) {
    if (applied->file) {
      report.text.insert(
          0,
          "These figures are for the file that `apply` would have written.\n");
    }
    return llvm::Error::success();
  }

  MEMPLAN_RETURN_IF_ERROR(WriteApplied(file, written, *flags.output));
  if (applied->file) {
    report.text += DescribeChanges(*applied, summary.peak(), added_bytes);
  }
  if (options.smallest && !applied->rewritten.held_by.empty()) {
    report.text += WrapLines(AsSentence(applied->rewritten.held_by) + '\n');
  }
  report.text += DescribeOutcome(*applied, TraitsOf(format->host->id),
                                 summary.peak(), *flags.output);
  return llvm::Error::success();
}

}  // namespace memplan
