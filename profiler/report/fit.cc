#include "profiler/report/fit.h"

#include <algorithm>

#include "profiler/report/columns.h"
#include "profiler/report/inspection.h"
#include "profiler/report/settings.h"
#include "profiler/report/text.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

const Verdict& MissedBy(const FitPoint& point) {
  return *std::ranges::find_if_not(point.summary.verdicts, &Verdict::fits);
}

const RankSummary& FullestOf(const FitPoint& point) {
  return *std::ranges::max_element(point.summary.ranks, {},
                                   &RankSummary::required_bytes);
}

bool VariesMicrobatches(const FitResult& result) {
  return result.dimension == "microbatches";
}

// The part of memory that the next value would grow most. If no value fits, the
// largest part.
const char* LimitOf(const FitResult& result) {
  if (!result.next) {
    if (!result.refusal.empty()) return "model";
    return VariesMicrobatches(result) &&
                   SettingText(result.largest->plan, "schedule") == "1f1b"
               ? "plateau"
               : "range";
  }
  const Verdict& missed = MissedBy(*result.next);
  if (missed.limit != Verdict::Limit::kCapacity) return "arena";
  const RankSummary& after = result.next->summary.ranks[missed.rank];
  const RankSummary before = result.largest
                                 ? result.largest->summary.ranks[missed.rank]
                                 : RankSummary();
  const int64_t arena = after.arena_bytes - before.arena_bytes;
  const int64_t state = after.state_bytes - before.state_bytes;
  const int64_t weights = result.next->plan.root().options()->weights_in_rom()
                              ? 0
                              : after.weight_bytes - before.weight_bytes;
  const int64_t reserve =
      result.largest ? 0 : result.next->plan.root().options()->reserve();
  const int64_t workspace = after.workspace_bytes - before.workspace_bytes;
  if (reserve > std::max({arena, state, weights, workspace})) return "reserve";
  if (workspace > std::max({arena, state, weights})) return "workspace";
  if (weights > std::max(arena, state)) return "weights";
  return state > arena ? "state" : "arena";
}

const char* DescribeRangeEnd(const FitResult& result) {
  if (!IsFromConfig(result.largest->plan)) {
    return "the end of its exported range";
  }
  return VariesMicrobatches(result)
             ? "the most that --microbatches takes"
             : "the configuration's max_position_embeddings, with any RoPE "
               "scaling";
}

std::string DescribeAnswer(const FitResult& result, llvm::StringRef limit) {
  std::string name = Printable(result.dimension);
  if (!result.largest) {
    return Format("No {0} fits, limited by the {1}.\n", name, limit);
  }
  const int64_t value = result.largest->value;
  if (name == "microbatches" || name == "lanes") name = "number of " + name;
  if (limit == "plateau") {
    return Format(
        "{0:N} micro-batches fit, and there memory levels off: under 1F1B, "
        "each further one\nadds only its token ids and targets. Rewrites may "
        "save less on a longer step, so\nplan the number that you will use.\n",
        value);
  }
  return Format("The largest {0} that fits is {1:N}, {2}.\n", name, value,
                limit == "range" ? DescribeRangeEnd(result)
                                 : Format("limited by the {0}", limit));
}

void PrintRequests(const FitPoint& largest, llvm::raw_ostream& out) {
  const std::optional<RequestCount> requests = CountRequests(largest.plan);
  if (!requests) return;
  out << Format("That is {0} at once: batch {1:N} x lanes {2:N} x dp {3:N}.\n",
                FormatCount(requests->total(), "request"), requests->batch,
                requests->lanes, requests->dp)
      << Format("Each takes {0} of cache on the fullest rank.\n",
                FormatBytes(FullestOf(largest).cache_bytes /
                            requests->on_a_rank()));
}

void PrintPoints(const FitResult& result, llvm::raw_ostream& out) {
  constexpr const char* kRow = "{0,12}{1,13}{2,13}{3,13}{4,13}  {5}\n";
  out << '\n'
      << Format("{0,12}{1,13}{2,13}{3,13}{4,13}\n", "value", "arena", "weights",
                "state", "required");
  for (const auto* point : {&result.largest, &result.next}) {
    if (!*point) continue;
    const RankSummary& rank = FullestOf(**point);
    out << Format(kRow, Format("{0:N}", (*point)->value),
                  FormatBytes(rank.arena_bytes), FormatBytes(rank.weight_bytes),
                  FormatBytes(rank.state_bytes),
                  FormatBytes(rank.required_bytes),
                  point == &result.largest ? "fits" : "does not");
  }
  out << '\n';
}

}  // namespace

std::string DescribeMiss(const FitResult& result) {
  const FitPoint& next = result.next.value();
  return Format("At {0:N}. {1}", next.value,
                DescribeVerdict(next.plan, next.summary, MissedBy(next)));
}

void PrintFit(const FitResult& result, llvm::raw_ostream& out) {
  const llvm::StringRef limit = LimitOf(result);
  out << DescribeAnswer(result, limit);
  if (result.largest) PrintRequests(*result.largest, out);
  const FitPoint& shown = result.shown();
  out << DescribeBuild(shown.plan);
  PrintPoints(result, out);
  PrintVerdicts(shown.plan, shown.summary, out);
  if (!result.refusal.empty()) {
    out << "The next is refused: " << Printable(result.refusal) << ".\n";
  }
  if (!result.next) return;
  const FitPoint& next = *result.next;
  const RankSummary& missing = next.summary.ranks[MissedBy(next).rank];
  const Peak peak = ExplainPeak(next.plan, missing.rank);
  for (const Advice& advice : AdviseOnSettings(next.plan, missing, peak)) {
    out << WrapLines(Format("At {0:N}: {1}\n", next.value, advice.text));
  }
  if (limit != "arena") return;
  const fb::Options& options = *next.plan.root().options();
  if (!options.smallest() && !options.as_given()) {
    out << "More may fit with --arena-budget min.\n";
  }
  PrintPeakBuffers(peak, out, Format(" of {0:N}", next.value));
}

JsonRows AddFitJson(const FitResult& result, llvm::json::Object& report) {
  const FitPoint& shown = result.shown();
  JsonRows ranks = AddSummaryJson(shown.plan, shown.summary, report);
  AddPeakJson(ExplainPeak(shown.plan, FullestOf(shown).rank), report);
  report["dimension"] = Printable(result.dimension);
  report["limited_by"] = LimitOf(result);
  report["value"] = nullptr;
  report["next"] = nullptr;
  report["refusal"] = TextOrNull(Printable(result.refusal));
  if (result.largest) report["value"] = result.largest->value;
  report["requests"] = nullptr;
  if (const auto requests = CountRequests(shown.plan)) {
    report["requests"] = result.largest ? requests->total() : 0;
  }
  if (!result.next) return ranks;
  const RankSummary& rank = FullestOf(*result.next);
  report["next"] = llvm::json::Object{{"value", result.next->value},
                                      {"arena_bytes", rank.arena_bytes},
                                      {"weight_bytes", rank.weight_bytes},
                                      {"state_bytes", rank.state_bytes},
                                      {"workspace_bytes", rank.workspace_bytes},
                                      {"required_bytes", rank.required_bytes}};
  return ranks;
}

}  // namespace memplan
