#include "profiler/report/summary.h"

#include <algorithm>

#include "profiler/verify/names.h"

namespace memplan {
namespace {

RankSummary SummarizeProgram(const Plan& plan, const Program& program) {
  const fb::Program& table = *program.table;
  RankSummary summary{.as_given_bytes = table.as_given_bytes(),
                      .lower_bound_bytes = table.lower_bound_bytes(),
                      .weight_bytes = table.weight_bytes(),
                      .state_bytes = table.state_bytes(),
                      .optimal = table.optimal()};
  for (const fb::Pool* pool : *table.pools())
    summary.arena_bytes += pool->size();
  summary.total_bytes =
      summary.arena_bytes + summary.weight_bytes + summary.state_bytes;
  const fb::Options& options = *plan.root().options();
  summary.required_bytes =
      summary.total_bytes + options.reserve() -
      (options.weights_in_rom() ? summary.weight_bytes : 0);
  const Names names(plan, program);
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    if (program.steps[i].op() == Op::kOpaque) {
      ++summary.opaque_operators[names.Operator(i)];
    }
  }
  return summary;
}

Verdict Judge(const std::vector<RankSummary>& ranks, Verdict::Limit limit,
              int64_t allowed_bytes, int64_t RankSummary::* needed) {
  const RankSummary& worst = *std::ranges::max_element(ranks, {}, needed);
  const bool proved = std::ranges::any_of(ranks, [&](const RankSummary& rank) {
    const int64_t room_to_shrink =
        rank.optimal ? 0 : rank.arena_bytes - rank.lower_bound_bytes;
    return rank.*needed - room_to_shrink > allowed_bytes;
  });
  return {limit, worst.rank, allowed_bytes, worst.*needed, proved};
}

}  // namespace

bool Summary::fits() const {
  return std::ranges::all_of(verdicts, &Verdict::fits);
}

Summary Summarize(const Plan& plan) {
  std::vector<RankSummary> programs;
  programs.reserve(plan.program_count());
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    programs.push_back(SummarizeProgram(plan, plan.program(i)));
  }
  Summary summary;
  for (uint32_t i = 0; i < plan.rank_count(); ++i) {
    summary.ranks.push_back(programs[plan.root().ranks()->Get(i)->program()]);
    summary.ranks.back().rank = i;
  }
  summary.peak_rank =
      std::ranges::max_element(summary.ranks, {}, &RankSummary::total_bytes)
          ->rank;

  const fb::Options& options = *plan.root().options();
  if (const auto budget = options.arena_budget()) {
    summary.verdicts.push_back(Judge(summary.ranks,
                                     Verdict::Limit::kArenaBudget, *budget,
                                     &RankSummary::arena_bytes));
  }
  if (const auto capacity = options.capacity()) {
    summary.verdicts.push_back(Judge(summary.ranks, Verdict::Limit::kCapacity,
                                     *capacity, &RankSummary::required_bytes));
  }
  if (!plan.ProgramOfRank(summary.peak_rank).steps.empty()) {
    summary.not_counted = {"kernel workspace", "library memory"};
  }
  if (!summary.peak().opaque_operators.empty()) {
    summary.not_counted.emplace_back("opaque operators' temporaries");
  }
  return summary;
}

}  // namespace memplan
