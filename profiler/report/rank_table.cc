// The table of a job's ranks.

#include <algorithm>
#include <tuple>

#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {
namespace {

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
