#include "profiler/report/text.h"

#include <algorithm>
#include <tuple>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/ScopedPrinter.h"
#include "profiler/report/columns.h"
#include "profiler/report/host_text.h"
#include "profiler/report/settings.h"
#include "profiler/verify/verify.h"
#include "runtime/session/names.h"
#include "schema/rewrites.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

constexpr int kLabelAndSizeColumns = 24;
constexpr size_t kPoolsShown = 16;
constexpr size_t kSlowStepsShown = 3;

void PrintRow(const std::string& label, int64_t bytes, const std::string& note,
              llvm::raw_ostream& out) {
  // A long label takes the room that the size leaves.
  const std::string size = FormatBytes(bytes);
  const int64_t gap = kLabelAndSizeColumns - ColumnsOf(label + size);
  out << llvm::StringRef(Format("{0}{1}{2} {3,16:N}  {4}", label,
                                std::string(std::max<int64_t>(gap, 1), ' '),
                                size, bytes, note))
             .rtrim()
      << '\n';
}

void PrintArenaRows(const RankSummary& rank, llvm::raw_ostream& out) {
  out << Format("{0,41}\n", "bytes");
  PrintRow("as given", rank.as_given_bytes, "live peak as exported", out);
  PrintRow("lower bound", rank.lower_bound_bytes, "live peak of this schedule",
           out);
  std::string note = rank.optimal ? "planned, optimal" : "planned";
  if (rank.lower_bound_bytes > 0 && rank.arena_bytes > rank.lower_bound_bytes) {
    note +=
        Format(", {0:P} above the bound",
               static_cast<double>(rank.arena_bytes - rank.lower_bound_bytes) /
                   static_cast<double>(rank.lower_bound_bytes));
  }
  PrintRow("arena", rank.arena_bytes, note, out);
}

void PrintCacheRow(const Plan& plan, const RankSummary& rank,
                   llvm::raw_ostream& out) {
  if (rank.cache_bytes == 0) return;
  std::string note;
  if (const auto requests = CountRequests(plan)) {
    const int64_t count = requests->on_a_rank();
    note = count == 1 ? "for one request"
                      : Format("{0:N} requests of {1}", count,
                               FormatBytes(rank.cache_bytes / count));
  }
  PrintRow("  caches", rank.cache_bytes, note, out);
}

void PrintPeakSplit(const PeakSplit& split, llvm::raw_ostream& out) {
  PrintRow("  parameters", split.parameters, "the total, as it is at the peak",
           out);
  PrintRow("  gradients", split.gradients, "", out);
  PrintRow("  optimizer", split.optimizer, "", out);
  PrintRow("  activations", split.activations, "", out);
  PrintRow("  communication", split.communication, "", out);
  PrintRow("  unused", split.unused, "gaps in the arena", out);
}

void PrintPoolRows(const Plan& plan, const Program& program,
                   llvm::raw_ostream& out) {
  const auto& pools = *program.table->pools();
  const std::vector<TierUse> uses = TierUses(plan, program);
  if (pools.size() < 2 && uses.empty()) return;
  std::vector<int64_t> counts(pools.size());
  for (const fb::Buffer& buffer : program.buffers) {
    if (buffer.space() == Space::kArena) ++counts[buffer.pool()];
  }
  for (uint32_t i = 0; i < std::min<size_t>(pools.size(), kPoolsShown); ++i) {
    PrintRow("  " + Printable(pools[i]->name()->string_view()),
             pools[i]->size(), FormatCount(counts[i], "buffer"), out);
  }
  if (pools.size() > kPoolsShown) {
    out << Format("  and {0:N} more; --json lists them all\n",
                  pools.size() - kPoolsShown);
  }
}

// What cut the search short, as the end of a sentence; empty if nothing did.
std::string DescribeEnding(const Plan& plan, const RankSummary& rank) {
  const auto seconds = plan.root().options()->time_limit_seconds();
  switch (rank.ending) {
    case fb::Ending::kWorkLimit:
      // Under a time limit, the lesser searches among pools still count work.
      if (rank.work_limit == 0) return "used up the work allowed for one arena";
      return Format("reached {0}its work limit of {1:N}; see --time-limit",
                    plan.ProgramOfRank(rank.rank).table->pools()->size() > 1
                        ? "part of "
                        : "",
                    rank.work_limit);
    case fb::Ending::kTimeLimit:
      return "reached its time limit of " +
             llvm::to_string(llvm::format("%g", seconds.value_or(0))) + " s";
    case fb::Ending::kInterrupted:
      return "was interrupted; this is the best placement so far";
    default:
      return "";
  }
}

void PrintSlowestSteps(std::vector<StepTime> times, llvm::raw_ostream& out) {
  std::ranges::stable_sort(times, std::greater<>(), &StepTime::seconds);
  times.resize(std::min(times.size(), kSlowStepsShown));
  for (const StepTime& time : times) {
    out << Format("{0,10:F3} ms  step {1}, {2}\n", 1000 * time.seconds,
                  time.step, time.op);
  }
}

std::string FormatShare(double share) {
  if (share == 0) return "none";
  return share < 0.0001 ? "<0.01%" : Format("{0:P}", share);
}

void PrintRewrites(const RankSummary& rank, llvm::raw_ostream& out) {
  constexpr const char* kRow = "{0,-20}{1,7}{2,14}{3,19}\n";
  if (!rank.rewrites.empty()) {
    out << '\n'
        << Format(kRow, "rewrite", "places", "peak saved", "arithmetic added");
  }
  for (const RewriteSummary& rewrite : rank.rewrites) {
    out << Format(kRow, TraitsOf(rewrite.kind).label, rewrite.sites->size(),
                  FormatBytes(rewrite.saved_bytes),
                  FormatShare(rewrite.extra_flops_ratio));
  }
  if (rank.updates_early()) {
    out << "\nEarly update: some weights or their moments change before all "
           "gradients exist.\nThat rules out clipping by the global norm, and "
           "skipping a step on overflow.\n";
  }
  if (rank.smallest_bytes) out << '\n' << DescribeSmallest(rank) << '\n';
}

void PrintBalanced(const RankSummary& rank, llvm::raw_ostream& out) {
  if (!rank.balanced_arena_bytes) return;
  if (*rank.balanced_arena_bytes == rank.arena_bytes) {
    out << "\nThis holds for any routing, and balanced routing needs no "
           "less.\n";
    return;
  }
  out << "\nThis holds for any routing. If every expert had as many tokens:\n";
  PrintRow("arena", *rank.balanced_arena_bytes, "balanced", out);
  PrintRow("total", *rank.IfBalanced(rank.total_bytes), "balanced", out);
}

constexpr size_t kRanksUnfolded = 8;

struct RankRow {
  std::string label;
  const RankSummary* rank = nullptr;
};

std::vector<RankRow> FoldRanks(const Summary& summary) {
  const std::vector<RankSummary>& ranks = summary.ranks;
  const auto figures = [](const RankSummary& rank) {
    return std::tie(rank.lower_bound_bytes, rank.arena_bytes, rank.weight_bytes,
                    rank.state_bytes, rank.sent_bytes, rank.peak_split);
  };
  const auto alike = [&](const RankSummary& a, const RankSummary& b) {
    return a.program == b.program ||
           (ranks.size() > kRanksUnfolded && figures(a) == figures(b));
  };
  std::vector<RankRow> rows;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && alike(ranks[first], ranks[last + 1])) {
      ++last;
    }
    rows.push_back({FormatRankRun(first, last - first + 1), &ranks[first]});
  }
  return rows;
}

void PrintSplitRows(const std::vector<RankRow>& rows, llvm::raw_ostream& out) {
  constexpr const char* kRow = "{0,9}{1,11}{2,11}{3,11}{4,12}{5,14}{6,11}\n";
  out << '\n'
      << Format(kRow, "rank", "parameters", "gradients", "optimizer",
                "activations", "communication", "unused");
  for (const auto& [label, rank] : rows) {
    if (!rank->peak_split) continue;
    const PeakSplit& split = *rank->peak_split;
    out << Format(kRow, label, FormatBytes(split.parameters),
                  FormatBytes(split.gradients), FormatBytes(split.optimizer),
                  FormatBytes(split.activations),
                  FormatBytes(split.communication), FormatBytes(split.unused));
  }
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  constexpr const char* kUnits[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return Format("{0} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return Format(value < 100 ? "{0:F2} {1}" : "{0:F1} {1}", value, kUnits[unit]);
}

std::string FormatPercent(int64_t part, int64_t whole) {
  if (part <= 0 || whole <= 0) return "0%";
  const double percent =
      100 * static_cast<double>(part) / static_cast<double>(whole);
  if (percent < 1) return "<1%";
  return part < whole && percent > 99 ? ">99%" : Format("{0:F0}%", percent);
}

std::string FormatCount(int64_t count, const char* noun) {
  return Format("{0:N} {1}{2}", count, noun, count == 1 ? "" : "s");
}

std::string ReplaceAll(llvm::StringRef text, llvm::StringRef from,
                       llvm::StringRef to) {
  llvm::SmallVector<llvm::StringRef> parts;
  text.split(parts, from);
  return llvm::join(parts, to);
}

std::string DescribeVerdict(const Plan& plan, const Summary& summary,
                            const Verdict& verdict) {
  const RankSummary& rank = summary.ranks[verdict.rank];
  if (verdict.figure != HostFigure::kPlacement) {
    return DescribeHostVerdict(plan, rank, verdict);
  }
  const fb::Options& options = *plan.root().options();
  std::string text = verdict.fits() ? "Fits: " : "Does not fit: ";
  if (summary.ranks.size() > 1) text += Format("on rank {0}, ", rank.rank);
  const bool pool = verdict.limit == Verdict::Limit::kPool;
  text += pool ? Format("pool {0} {1:N}", verdict.pool, verdict.needed_bytes)
               : Format("arena {0:N}", rank.arena_bytes);
  const bool capacity = verdict.limit == Verdict::Limit::kCapacity;
  if (capacity) {
    text +=
        Format(" + weights {0} + state {1:N}",
               options.weights_in_rom() ? "0 (in ROM)"
                                        : Format("{0:N}", rank.weight_bytes),
               rank.state_bytes);
    for (const auto& [name, bytes] :
         {std::pair("workspace", rank.workspace_bytes),
          std::pair("runtime", rank.runtime_bytes),
          std::pair("libraries", rank.library_bytes)}) {
      if (bytes > 0) text += Format(" + {0} {1:N}", name, bytes);
    }
    text += Format(" + reserve {0:N} = {1:N}", options.reserve(),
                   verdict.needed_bytes);
  }
  constexpr const char* kLimits[] = {"budget", "capacity", "size"};
  text += Format(" bytes, against a {0} of {1:N}",
                 kLimits[static_cast<size_t>(verdict.limit)],
                 verdict.allowed_bytes);
  if (verdict.fits()) {
    if (verdict.limit != Verdict::Limit::kArenaBudget || rank.needs.empty())
      return text;
    return Format(
        "{0}. That bounds only the planned tensors: {1}, which --capacity "
        "bounds",
        text, DescribeNeed(plan, rank));
  }
  const bool exact =
      verdict.shortfall_bytes == verdict.needed_bytes - verdict.allowed_bytes;
  text += Format("; {0}{1} short, and ", exact ? "" : "at least ",
                 FormatCount(verdict.shortfall_bytes, "byte"));
  const char* remedy = "";
  if (capacity && options.target_threads() > 1 &&
      verdict.shortfall_bytes < rank.workspace_bytes) {
    remedy = ". Fewer --target-threads may need less workspace";
  }
  if (verdict.proved) {
    text += "it is proved that no placement fits";
    // Other rewrites might.
    if (!rank.rewrites.empty() && !pool)
      text += " for the smallest schedule found";
    return text + remedy;
  }
  text += "not proved: a better placement may exist";
  text += remedy;
  if (!pool && options.tiers() != nullptr && options.tiers()->size() > 1) {
    text +=
        ". Fast pools are filled first; fewer or smaller ones can lower the "
        "total";
  }
  const std::string ending = DescribeEnding(plan, rank);
  return ending.empty() ? text : text + ". The search " + ending;
}

std::string FormatRankRun(size_t first, size_t count) {
  return count == 1 ? Format("{0}", first)
                    : Format("{0}-{1}", first, first + count - 1);
}

void PrintSummary(const Plan& plan, const Summary& summary,
                  llvm::raw_ostream& out) {
  if (!summary.peak().needs.empty()) {
    PrintNeedHeadline(plan, summary.peak(), out);
    out << '\n';
  }
  if (const std::string build = DescribeBuild(plan); !build.empty()) {
    out << build << '\n';
  }
  if (summary.ranks.size() > 1) {
    PrintRanks(summary, out);
    const bool equal =
        std::ranges::all_of(summary.ranks, [&](const RankSummary& rank) {
          return rank.program == summary.peak().program;
        });
    out << (equal ? "\nEach rank needs:\n"
                  : Format("\nRank {0} needs the most:\n", summary.peak_rank));
  }
  PrintRankFigures(plan, summary, summary.peak(), out);
}

void PrintRankFigures(const Plan& plan, const Summary& summary,
                      const RankSummary& rank, llvm::raw_ostream& out) {
  if (!rank.needs.empty()) {
    PrintNeedTable(plan, rank, out);
    out << "\nThe model's tensors alone, as memplan places them:\n";
  }
  PrintArenaRows(rank, out);
  const Program program = plan.ProgramOfRank(rank.rank);
  PrintPoolRows(plan, program, out);
  const bool is_model = !program.is_buffer_list();
  if (is_model) {
    PrintRow("weights", rank.weight_bytes, "", out);
    PrintRow("state", rank.state_bytes, "", out);
    PrintCacheRow(plan, rank, out);
    PrintRow("total", rank.total_bytes, "", out);
  }
  if (rank.peak_split) PrintPeakSplit(*rank.peak_split, out);
  if (rank.workspace_bytes > 0) {
    const uint32_t threads = plan.root().options()->target_threads();
    PrintRow("workspace", rank.workspace_bytes,
             Format("for kernels, on up to {0} thread{1}", threads,
                    threads == 1 ? "" : "s"),
             out);
    PrintRow("required", rank.required_bytes, "what a capacity must hold", out);
  }
  if (rank.flash_bytes && rank.ram_bytes) {
    PrintRow("flash", *rank.flash_bytes, "weights, plan, core and kernels",
             out);
    PrintRow("RAM", *rank.ram_bytes, "arena, state, instance and stack", out);
  }
  if (rank.external_bytes > 0) {
    PrintRow("external", rank.external_bytes, "inputs in the caller's memory",
             out);
  }
  if (!rank.needs.empty() && !plan.root().options()->weights_in_rom()) {
    out << '\n';
    PrintRow("file", rank.stored_weight_bytes.value_or(0), "with its weights",
             out);
    PrintRow("required", rank.required_bytes, "what a capacity must hold", out);
  }
  if (const auto& sharded = rank.sharded) {
    out << Format("\nSharded: parameters {0}, gradients {1}, optimizer {2}.\n",
                  FormatBytes(sharded->parameters),
                  FormatBytes(sharded->gradients),
                  FormatBytes(sharded->optimizer));
  }
  PrintBalanced(rank, out);
  PrintRewrites(rank, out);
  const fb::Host host = plan.root().options()->host();
  out << Format(
      "\n{0:N} arena buffers",
      std::ranges::count(program.buffers, Space::kArena, &fb::Buffer::space));
  if (is_model) out << Format(", {0:N} steps", program.steps.size());
  out << ".\n";
  if (plan.root().options()->smallest() && rank.rewrites.empty() &&
      !rank.tensor_arena_bytes) {
    out << "Nothing was rewritten, so `min` is the best placement found.\n";
  }
  // The endings are in order of how much they matter.
  const std::string ending = DescribeEnding(
      plan, *std::ranges::max_element(summary.ranks, {}, &RankSummary::ending));
  if (!ending.empty()) out << "The search " << ending << ".\n";
  if (!rank.opaque_operators.empty() && host == fb::Host::kMemplan) {
    out << "Opaque operators, which are planned from their shapes and do not "
           "run:\n";
    for (const auto& [name, count] : rank.opaque_operators) {
      out << Format("{0,8:N}  {1}\n", count, name);
    }
  }
  PrintVerdicts(plan, summary, out);
}

void PrintVerdicts(const Plan& plan, const Summary& summary,
                   llvm::raw_ostream& out) {
  for (const Verdict& verdict : summary.verdicts) {
    if (!verdict.fits()) continue;
    const std::string line = DescribeVerdict(plan, summary, verdict) + ".\n";
    out << (summary.peak().needs.empty() ? line : WrapLines(line));
  }
  out << WrapLines(DescribeScope(summary.scope) + '\n', 0);
}

void PrintPeakBuffers(const Peak& peak, llvm::raw_ostream& out,
                      const std::string& whose) {
  if (peak.buffers.empty()) return;
  out << '\n'
      << ClipEnd(
             Format("Live at the peak{0}, step {1}{2}", whose, peak.peak.time,
                    peak.step ? " (" + peak.step->op + ")" : ""),
             kTerminalColumns)
      << '\n';
  PrintBufferGroups(peak, GroupAlike(peak), out);
}

void PrintProfile(const RankSummary& planned, const Profile& profile,
                  llvm::raw_ostream& out) {
  PrintArenaRows(planned, out);
  PrintRow("measured", profile.measured_bytes, "extent that the run touched",
           out);
  PrintRow("measured live", profile.measured_live_bytes,
           "peak from first write to last read", out);
  PrintRow("workspace", profile.workspace_bytes,
           "for kernels, outside the arena", out);
  if (const auto& device = profile.device) {
    out << "\nIn use on " << Printable(device->name) << '\n';
    PrintRow("before load", device->used_before_bytes,
             "the context, and other processes", out);
    PrintRow("memplan", device->allocated_bytes,
             "arena, weights, state, workspace", out);
    PrintRow("libraries", device->library_bytes(),
             "their memory, and kernels' code", out);
    PrintRow("after the run", device->used_after_bytes, "", out);
  }
  out << Format("\n{0:N} steps ran in {1:F3} ms", profile.steps_run,
                1000 * profile.run_seconds);
  if (profile.graph_seconds) {
    out << Format(", and in {0:F3} ms as {1:N} launches in CUDA graphs",
                  1000 * *profile.graph_seconds, profile.graph_launches);
  }
  out << ".\n";
  PrintSlowestSteps(profile.step_times, out);
  if (profile.heap) {
    out << Format(
        "Heap allocations after load: {0:N} by memplan, {1:N} by "
        "libraries ({2}).\n",
        profile.heap->own_allocations, profile.heap->library_allocations,
        FormatBytes(profile.heap->library_bytes));
  }
  if (profile.fallback_launches > 0) {
    out << Format(
        "{0:N} products or convolutions took a slow kernel: no library took "
        "them.\n",
        profile.fallback_launches);
  }
  if (!profile.not_compared.empty()) {
    out << "Not compared with an unshared run, which did not load: "
        << profile.not_compared << ".\n";
  }
  if (profile.outputs_match) {
    out << "With dead buffers poisoned, the outputs equal those of an unshared "
           "run.\n";
  }
}

std::string DescribeSmallest(const RankSummary& rank) {
  const int64_t saved = rank.lower_bound_bytes - rank.smallest_bytes.value();
  if (saved <= 0) return "--arena-budget min would save no more.";
  return Format(
      "--arena-budget min would save another {0}, for a live peak of {1}.",
      FormatBytes(saved), FormatBytes(*rank.smallest_bytes));
}

void PrintRanks(const Summary& summary, llvm::raw_ostream& out) {
  const std::vector<RankRow> rows = FoldRanks(summary);
  const bool sends = std::ranges::any_of(
      rows, [](const RankRow& row) { return row.rank->sent_bytes > 0; });
  const char* const format = sends ? "{0,9} {1,10} {2,10} {3,10} {4,10} {5,10}"
                                   : "{0,9} {1,12} {2,12} {3,12} {4,12} {5,12}";
  out << Format(format, "rank", "live peak", "arena", "weights", "state",
                "total")
      << (sends ? "  sent a call\n" : "\n");
  for (const auto& [label, rank] : rows) {
    out << Format(
        format, label, FormatBytes(rank->lower_bound_bytes),
        FormatBytes(rank->arena_bytes), FormatBytes(rank->weight_bytes),
        FormatBytes(rank->state_bytes), FormatBytes(rank->total_bytes));
    if (sends) {
      out << Format("{0,13}", rank->sent_bytes ? FormatBytes(*rank->sent_bytes)
                                               : "unknown");
    }
    out << '\n';
  }
  if (std::ranges::any_of(rows, [](const RankRow& row) {
        return row.rank->peak_split.has_value();
      })) {
    PrintSplitRows(rows, out);
  }
}

}  // namespace memplan
