#include "profiler/gate/comparison.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "profiler/gate/host_comparison.h"
#include "profiler/report/text.h"
#include "schema/hosts.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using Figure = FigureChange::Figure;
using Outcome = FigureChange::Outcome;

// A stored ratio has four decimals.
constexpr double kLeastFlopsChange = 1e-4;

// Ranks that are equal both in the baseline and now.
struct RankRun {
  uint32_t first = 0;
  uint32_t count = 1;
};

FigureChange JudgeFigure(RankRun ranks, Figure figure, int64_t before,
                         int64_t now, GrowthTolerance tolerance) {
  return {ranks.first, ranks.count, figure,
          before,      now,         JudgeGrowth(before, now, tolerance)};
}

int64_t UnrewrittenPeak(const RankBaseline& rank) {
  return rank.lower_bound_bytes + rank.rewritten_bytes;
}

std::string RankPrefix(const GateResult& result, RankRun ranks) {
  if (result.rank_count == 1) return "The";
  return Format("On rank{0} {1}, the", ranks.count > 1 ? "s" : "",
                FormatRankRun(ranks.first, ranks.count));
}

void CompareRanks(RankRun ranks, const RankBaseline& before,
                  const RankBaseline& now, const llvm::json::Object& options,
                  GrowthTolerance tolerance, GateResult& result) {
  FigureChange arena = JudgeFigure(ranks, Figure::kArena, before.arena_bytes,
                                   now.arena_bytes, tolerance);
  const bool capacity = static_cast<bool>(options.getInteger("capacity"));
  const bool limited = (capacity || options.getInteger("arena_budget")) &&
                       options.getBoolean("arena_budget_min") != true;
  // The planner stops once it meets the limit, so a smaller model can be given
  // a larger arena.
  const bool relaxed =
      UnrewrittenPeak(now) < UnrewrittenPeak(before) ||
      (capacity && UnrewrittenPeak(now) == UnrewrittenPeak(before) &&
       now.weight_bytes + now.state_bytes <
           before.weight_bytes + before.state_bytes);
  if (limited && relaxed && arena.regressed()) {
    arena.outcome = Outcome::kTolerated;
    result.notes.push_back(RankPrefix(result, ranks) +
                           " model needs less, so less was done to meet the "
                           "baseline's limit, and the arena is larger.");
  }
  result.figures.push_back(arena);
  const auto compare = [&](Figure figure, int64_t was, int64_t is) {
    result.figures.push_back(JudgeFigure(ranks, figure, was, is, tolerance));
  };
  compare(Figure::kWeights, before.weight_bytes, now.weight_bytes);
  compare(Figure::kState, before.state_bytes, now.state_bytes);
  if (limited && (before.rewritten_bytes > 0 || now.rewritten_bytes > 0)) {
    compare(Figure::kUnrewrittenPeak, UnrewrittenPeak(before),
            UnrewrittenPeak(now));
  }
  // An earlier release may have lowered the very same model otherwise.
  const bool lowered_otherwise = options.get("target") == nullptr &&
                                 before.fingerprint == now.fingerprint &&
                                 before.as_given_bytes != now.as_given_bytes;
  if (before.exported_peak_bytes && now.exported_peak_bytes) {
    compare(Figure::kExportedPeak, *before.exported_peak_bytes,
            *now.exported_peak_bytes);
  } else if (before.as_given_bytes && now.as_given_bytes &&
             !lowered_otherwise) {
    compare(Figure::kExportedPeak, *before.as_given_bytes, *now.as_given_bytes);
    if (!result.updated && !result.figures.back().regressed() &&
        before.fingerprint != now.fingerprint &&
        now.exported_peak_bytes > before.as_given_bytes) {
      result.notes.push_back(
          RankPrefix(result, ranks) +
          " exported peak is compared with inputs freed after their last use, "
          "which is all that this baseline records. A JSON baseline from "
          "--update holds them for the whole call, as PyTorch does.");
    }
  }
  if (before.stored_weight_bytes && now.stored_weight_bytes) {
    compare(Figure::kStoredWeights, *before.stored_weight_bytes,
            *now.stored_weight_bytes);
  }
  if (now.rewritten_bytes > before.rewritten_bytes ||
      now.extra_flops_ratio > before.extra_flops_ratio + kLeastFlopsChange) {
    result.notes.push_back(Format(
        "{0} plan is rewritten more: fusion, tiling and recomputation save {1} "
        "for {2:P} more arithmetic, against {3} for {4:P} in the baseline.",
        RankPrefix(result, ranks), FormatBytes(now.rewritten_bytes),
        now.extra_flops_ratio, FormatBytes(before.rewritten_bytes),
        before.extra_flops_ratio));
  }
}

Space SpaceOfFigure(Figure figure) {
  if (figure == Figure::kWeights || figure == Figure::kStoredWeights)
    return Space::kWeight;
  return figure == Figure::kState ? Space::kState : Space::kArena;
}

// By their first ranks, the runs whose plans show a regression of the arena.
std::set<uint32_t> RanksWithLargerPlans(const GateResult& result) {
  std::set<uint32_t> ranks;
  for (const FigureChange& figure : result.figures) {
    if (figure.regressed() && (figure.figure == Figure::kArena ||
                               figure.figure == Figure::kUnrewrittenPeak)) {
      ranks.insert(figure.rank);
    }
  }
  return ranks;
}

void NoteMissingFigures(const RankBaseline& before, const RankBaseline& now,
                        GateResult& result) {
  std::vector<std::string> missing;
  if (now.as_given_bytes && !before.as_given_bytes) {
    missing.emplace_back("the exported peak");
  }
  if (now.stored_weight_bytes && !before.stored_weight_bytes) {
    missing.emplace_back("the stored weights");
  }
  if (!now.needs.empty() && before.needs.empty()) {
    missing.push_back(Format("the whole {0}", TraitsOf(now.host).memory));
  }
  if (result.updated || missing.empty()) return;
  result.notes.push_back(Format(
      "Not compared, since the baseline is older: {0}. Run with --update on "
      "the baseline's own model to add what it lacks.",
      llvm::join(missing, " and ")));
}

}  // namespace

Outcome JudgeGrowth(int64_t before_bytes, int64_t now_bytes,
                    GrowthTolerance tolerance) {
  const int64_t growth = now_bytes - before_bytes;
  if (growth <= 0) return growth < 0 ? Outcome::kImproved : Outcome::kSame;
  // The margin keeps growth of exactly 0.3% within "0.3%".
  const bool tolerated =
      growth <= tolerance.bytes ||
      100 * static_cast<double>(growth) <=
          tolerance.percent * static_cast<double>(before_bytes) * (1 + 1e-15);
  return tolerated ? Outcome::kTolerated : Outcome::kRegressed;
}

bool GateResult::passed() const {
  return std::ranges::all_of(conditions, &GateCondition::met) &&
         (updated || std::ranges::none_of(figures, &FigureChange::regressed));
}

void CompareFigures(const Baseline& before, const Baseline& now,
                    GrowthTolerance tolerance, GateResult& result) {
  if (!before.producer.empty() && before.producer != now.producer) {
    result.notes.push_back(Format(
        "The baseline is from {0} and this is {1}, which may plan differently.",
        before.producer, now.producer));
  }
  if (before.CountRanks() != now.CountRanks()) {
    result.conditions.push_back(
        {"ranks", result.updated,
         Format("The number of ranks changed from {0} to {1}",
                before.CountRanks(), now.CountRanks()),
         "the number of ranks changed"});
  }
  NoteMissingFigures(before.runs.front(), now.runs.front(), result);
  CompareNeeds(before.runs.front(), now.runs.front(), tolerance, result);
  auto old_run = before.runs.begin();
  auto new_run = now.runs.begin();
  // Where those two begin.
  uint32_t old_first = 0;
  uint32_t new_first = 0;
  while (old_run != before.runs.end() && new_run != now.runs.end()) {
    const uint32_t first = std::max(old_first, new_first);
    const uint32_t old_end = old_first + old_run->rank_count;
    const uint32_t new_end = new_first + new_run->rank_count;
    CompareRanks({first, std::min(old_end, new_end) - first}, *old_run,
                 *new_run, before.options, tolerance, result);
    if (old_end <= new_end) {
      old_first = old_end;
      ++old_run;
    }
    if (new_end <= old_end) {
      new_first = new_end;
      ++new_run;
    }
  }
}

bool RewritesHideRegression(const GateResult& result) {
  const std::set<uint32_t> shown = RanksWithLargerPlans(result);
  return std::ranges::any_of(result.figures, [&](const FigureChange& figure) {
    return figure.figure == Figure::kExportedPeak && figure.regressed() &&
           !shown.contains(figure.rank);
  });
}

void ExplainRegressions(const Baseline& before, const Baseline& now,
                        const Baseline& exported, GateResult& result) {
  const std::set<uint32_t> shown = RanksWithLargerPlans(result);
  std::set<std::tuple<uint32_t, uint32_t, Space>> regressed;
  for (const FigureChange& figure : result.figures) {
    if (figure.regressed() && !figure.of_host()) {
      regressed.emplace(figure.rank, figure.rank_count,
                        SpaceOfFigure(figure.figure));
    }
  }
  llvm::StringMap<size_t> places;
  for (const auto& [rank, count, space] : regressed) {
    const RankBaseline& old_rank = before.OfRank(rank);
    const bool hidden = space == Space::kArena && !shown.contains(rank);
    const RankBaseline& new_rank = (hidden ? exported : now).OfRank(rank);
    if (hidden) {
      result.notes.push_back(
          RankPrefix(result, {rank, count}) +
          " plan hides this growth, but a runtime that runs the graph as "
          "exported, such as PyTorch, pays for it.");
    } else if (space == Space::kArena &&
               new_rank.lower_bound_bytes <= old_rank.lower_bound_bytes &&
               UnrewrittenPeak(new_rank) <= UnrewrittenPeak(old_rank)) {
      result.notes.push_back(
          RankPrefix(result, {rank, count}) +
          " live peak did not grow: the buffers are placed less tightly.");
    }
    // Fused and tiled values cannot be matched with those of the export.
    const bool matchable = !hidden || old_rank.rewritten_bytes <= 0;
    for (GrowthCause& cause : matchable
                                  ? FindGrowthCauses(old_rank, new_rank, space)
                                  : ListHeldValues(new_rank)) {
      if (cause.now.made.op == kUnreadWeight && !old_rank.stored_weight_bytes &&
          new_rank.stored_weight_bytes) {
        continue;
      }
      const auto [place, added] = places.try_emplace(
          Format("{0} {1} {2}", static_cast<int>(cause.change),
                 cause.added_bytes, cause.now.Key()),
          result.causes.size());
      if (added) result.causes.push_back(std::move(cause));
      for (uint32_t i = 0; i < count; ++i) {
        result.causes[place->second].ranks.push_back(rank + i);
      }
    }
  }
  std::ranges::stable_sort(result.causes, {}, [](const GrowthCause& cause) {
    return std::pair(cause.change == GrowthCause::Change::kHeld,
                     -cause.added_bytes);
  });
}

}  // namespace memplan
