#include "profiler/report/host_text.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "profiler/report/columns.h"
#include "profiler/report/text.h"
#include "schema/hosts.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

constexpr int kPartColumns = 24;

const HostTraits& HostOf(const Plan& plan) {
  return TraitsOf(plan.root().options()->host());
}

// With the plan's flags that change what `apply` writes. `budget` may be empty.
std::string ApplyWithBudget(const Plan& plan, const std::string& budget) {
  const fb::Options& options = *plan.root().options();
  std::string command = "`memplan apply";
  if (options.target() != fb::Target::kNone) {
    command += Format(" --target {0}", TraitsOf(options.target()).name);
  }
  if (options.in_place()) command += " --in-place";
  if (!budget.empty()) command += " --arena-budget " + budget;
  return command + '`';
}

bool HasBudget(const Plan& plan) {
  const fb::Options& options = *plan.root().options();
  return options.arena_budget() || options.smallest();
}

bool SharesArena(const Plan& plan) {
  return HostOf(plan).has_tensor_arena() &&
         plan.program(0).table->entry_points()->size() > 1;
}

std::string CannotRun(const RankSummary& rank) {
  return "cannot run, in any amount of memory: " + ListRefusals(rank.needs);
}

std::string WhatToMeasure(const Plan& plan, const RankSummary& rank) {
  return Format(
      "{0}. Measure {1}, and give --reserve what that is above {2:N} bytes",
      ListUnknowns(rank.needs), HostOf(plan).measure,
      LargestNeed(rank.needs).bytes);
}

// Of the verdict's sum, what is not the host's need.
int64_t BytesBesideNeed(const RankSummary& rank, const Verdict& verdict) {
  return verdict.needed_bytes - rank.NeedBytes(verdict.figure);
}

// Sentences, each after a full stop.
std::string HostRemedies(const Plan& plan, const RankSummary& rank,
                         const Verdict& verdict) {
  const HostTraits& host = HostOf(plan);
  const int64_t room = verdict.allowed_bytes - BytesBesideNeed(rank, verdict);
  const int64_t applied = rank.NeedBytes(HostFigure::kApplied);
  const fb::Options& options = *plan.root().options();
  const std::string apply = ApplyCommandOf(plan);
  // `apply` may enlarge the file, which counts unless it is in ROM.
  const bool file_counts =
      verdict.limit == Verdict::Limit::kCapacity && !options.weights_in_rom();
  if (applied <= room && !file_counts &&
      verdict.obstacle == Verdict::Obstacle::kNone) {
    return Format(". {0} would make it fit, with a {1} of {2:N} bytes", apply,
                  host.memory, applied);
  }
  std::string text;
  if (applied < rank.NeedBytes(verdict.figure)) {
    text += Format(". {0} would bring the {1} down to {2:N} bytes", apply,
                   host.memory, applied);
  }
  if (file_counts && verdict.shortfall_bytes <= rank.stored_weight_bytes) {
    text += ". If the file stays in flash, pass --weights-in rom";
  }
  std::vector<llvm::StringRef> fitting;
  for (const TargetNeed& need : rank.needs) {
    if (need.bytes <= room) fitting.emplace_back(need.target);
  }
  if (!fitting.empty()) {
    text += Format(". It is small enough for --target {0}",
                   llvm::join(fitting, "|"));
  }
  if (!host.has_tensor_arena() || room <= 0 || applied <= room) return text;
  if (SharesArena(plan)) {
    if (HasBudget(plan)) return text;
    return text +
           Format(
               ". The models' tails add up; `memplan plan` with --arena-budget "
               "{0} names the size to give `apply` for each",
               room);
  }
  if (!HasBudget(plan)) {
    text += Format(". {0} may get there by rewriting the model",
                   ApplyWithBudget(plan, std::to_string(room)));
  }
  return text +
         ". On memplan's own runtime, `--runtime memplan`, it may need less";
}

}  // namespace

std::string PartLabel(const std::string& name) {
  return ReplaceAll(name, "_", " ");
}

std::string ApplyCommandOf(const Plan& plan) {
  const fb::Options& options = *plan.root().options();
  // Only a rewrite heeds the budget.
  if (options.as_given()) return ApplyWithBudget(plan, "");
  if (options.smallest()) return ApplyWithBudget(plan, "min");
  const auto budget = options.arena_budget();
  // A note gives each file's.
  if (budget && SharesArena(plan)) return ApplyWithBudget(plan, "SIZE");
  return ApplyWithBudget(plan, budget ? std::to_string(*budget) : "");
}

std::string DescribeNeed(const Plan& plan, const RankSummary& rank) {
  const HostTraits& host = HostOf(plan);
  const TargetNeed& need = LargestNeed(rank.needs);
  return Format(
      "{0} needs a {1} of {2:N} bytes {3}{4}", host.title, host.memory,
      need.bytes,
      need.unknowns.empty() ? '(' + FormatBytes(need.bytes) + ')' : "or more",
      need.Where());
}

std::vector<std::string> DescribeObstacles(const Plan& plan,
                                           const RankSummary& rank) {
  std::vector<std::string> sentences;
  if (!ListRefusals(rank.needs).empty()) {
    sentences.push_back("The model " + CannotRun(rank));
  }
  if (!ListUnknowns(rank.needs).empty()) {
    sentences.push_back(plan.root().options()->reserve() > 0
                            ? "Left to --reserve, since it cannot be known: " +
                                  ListUnknowns(rank.needs)
                            : "Not counted, since it cannot be known: " +
                                  WhatToMeasure(plan, rank));
  }
  return sentences;
}

std::string DescribeHostVerdict(const Plan& plan, const RankSummary& rank,
                                const Verdict& verdict) {
  if (verdict.obstacle == Verdict::Obstacle::kRefused) {
    std::vector<llvm::StringRef> running;
    for (const TargetNeed& need : rank.needs) {
      if (need.refusals.empty()) running.emplace_back(need.target);
    }
    return "Does not fit: the model " + CannotRun(rank) +
           (running.empty()
                ? ""
                : ". It runs with --target " + llvm::join(running, "|")) +
           (HostOf(plan).has_tensor_arena() ? ". `--runtime memplan` may run it"
                                            : "");
  }
  const fb::Options& options = *plan.root().options();
  const bool capacity = verdict.limit == Verdict::Limit::kCapacity;
  const int64_t need_bytes = rank.NeedBytes(verdict.figure);
  const bool changed = need_bytes != rank.NeedBytes(HostFigure::kAsItIs);
  std::string sum = Format("{0} {1:N}", HostOf(plan).memory, need_bytes);
  if (capacity) {
    sum += " + file " +
           (options.weights_in_rom()
                ? "0 (in ROM)"
                : Format("{0:N}", rank.stored_weight_bytes.value_or(0)));
  }
  if (capacity || BytesBesideNeed(rank, verdict) > 0) {
    sum += Format(" + reserve {0:N} = {1:N}", options.reserve(),
                  verdict.needed_bytes);
  }
  sum += Format(" bytes{0}, against a {1} of {2:N}",
                changed ? "" : LargestNeed(rank.needs).Where(),
                capacity ? "capacity" : "budget", verdict.allowed_bytes);
  const char* const when = changed ? " after `memplan apply`" : "";
  if (verdict.fits()) return Format("Fits{0}: {1}", when, sum);
  if (verdict.shortfall_bytes == 0) {
    return Format("Not known to fit{0}: {1}, but that leaves out {2}", when,
                  sum, WhatToMeasure(plan, rank));
  }
  return Format("Does not fit{0}{1}: {2}; {3} short{4}",
                changed ? ", even" : "", when, sum,
                FormatCount(verdict.shortfall_bytes, "byte"),
                HostRemedies(plan, rank, verdict));
}

void PrintNeedHeadline(const Plan& plan, const RankSummary& rank,
                       llvm::raw_ostream& out) {
  out << WrapLines(DescribeNeed(plan, rank) + ".\n");
  for (const std::string& sentence : DescribeObstacles(plan, rank)) {
    out << WrapLines(sentence + ".\n");
  }
}

std::vector<NeedRow> NeedRows(const Plan& plan, const RankSummary& rank) {
  std::vector<NeedRow> rows;
  const auto add = [&](std::string label, std::string about, const auto& cell) {
    rows.push_back({std::move(label), std::move(about)});
    for (const TargetNeed& need : rank.needs) {
      rows.back().cells.push_back(cell(need));
    }
  };
  add("", "", [](const TargetNeed& need) {
    return need.target.empty() ? "bytes" : need.target;
  });
  add(HostOf(plan).memory, "for the file as it is",
      [](const TargetNeed& need) { return Format("{0:N}", need.bytes); });
  std::map<std::string, size_t> row_of;
  for (size_t column = 0; column < rank.needs.size(); ++column) {
    for (const NeedPart& part : rank.needs[column].parts) {
      if (part.bytes == 0) continue;
      const auto [row, is_new] = row_of.try_emplace(part.name, rows.size());
      if (is_new) {
        add("  " + PartLabel(part.name), part.about,
            [](const TargetNeed&) { return "0"; });
      }
      rows[row->second].cells[column] = Format("{0:N}", part.bytes);
    }
  }
  if (rank.needs.front().applied_bytes) {
    add("after `memplan apply`", "", [](const TargetNeed& need) {
      return Format("{0:N}", need.applied_bytes.value_or(need.bytes));
    });
  }
  return rows;
}

void PrintNeedTable(const Plan& plan, const RankSummary& rank,
                    llvm::raw_ostream& out) {
  for (const NeedRow& row : NeedRows(plan, rank)) {
    const std::string label = ClipEnd(row.label, kPartColumns);
    out << label;
    out.indent(kPartColumns - ColumnsOf(label));
    for (const std::string& cell : row.cells) out << Format("{0,14}", cell);
    out << '\n';
  }
}

}  // namespace memplan
