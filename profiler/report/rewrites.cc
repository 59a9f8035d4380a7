#include "profiler/report/rewrites.h"

#include "profiler/report/text.h"
#include "schema/error.h"
#include "schema/rewrites.h"

namespace memplan {
namespace {

std::string FormatShare(double share) {
  if (share == 0) return "none";
  return share < 0.0001 ? "<0.01%" : Format("{0:P}", share);
}

}  // namespace

std::string DescribeSmallest(const RankSummary& rank) {
  const int64_t saved = rank.lower_bound_bytes - rank.smallest_bytes.value();
  if (saved <= 0) return "--arena-budget min would save no more.";
  return Format(
      "--arena-budget min would save another {0}, for a live peak of {1}.",
      FormatBytes(saved), FormatBytes(*rank.smallest_bytes));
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

}  // namespace memplan
