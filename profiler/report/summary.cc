#include "profiler/report/summary.h"

#include <algorithm>

#include "profiler/report/rollups.h"
#include "profiler/report/scope.h"
#include "profiler/report/traffic.h"
#include "profiler/verify/names.h"
#include "profiler/verify/verify.h"
#include "schema/limits.h"

namespace memplan {
namespace {

void AddRewrites(const Program& program, const Names& names,
                 RankSummary& summary) {
  const fb::Program& table = *program.table;
  if (table.rewrites() == nullptr) return;
  const auto share = [&](double flops) {
    return table.flops() > 0 ? std::max(flops / table.flops(), 0.0) : 0;
  };
  double added_flops = 0;
  for (const fb::Rewrite* rewrite : *table.rewrites()) {
    auto sites = std::make_shared<std::vector<std::string>>();
    for (const uint32_t site : *rewrite->sites()) {
      const fb::Origin& origin = *table.origins()->Get(site);
      const std::string module = names.Text(origin.module_path());
      sites->push_back(module.empty() ? names.Text(origin.name()) : module);
    }
    summary.rewrites.push_back({rewrite->kind(), std::move(sites),
                                rewrite->saved_bytes(),
                                share(rewrite->added_flops())});
    added_flops += rewrite->added_flops();
  }
  summary.extra_flops_ratio = share(added_flops);
}

void AddTraffic(const Plan& plan, const Program& program,
                RankSummary& summary) {
  summary.sent_by_entry = CountSentBytes(plan, program);
  summary.sent_bytes = 0;
  for (const std::optional<int64_t>& bytes : summary.sent_by_entry) {
    summary.sent_bytes = bytes ? std::max(summary.sent_bytes, bytes) : bytes;
    if (!bytes) return;
  }
}

bool HoldsTrainingBuffers(const Plan& plan) {
  for (uint32_t index = 0; index < plan.program_count(); ++index) {
    const Program program = plan.program(index);
    if (program.table->roles() == nullptr) continue;
    for (uint32_t i = 0; i < program.buffers.size(); ++i) {
      const MemoryKind kind =
          DeclaredKind(program, i).value_or(MemoryKind::kState);
      if (program.buffers[i].space() != Space::kWeight &&
          (kind == MemoryKind::kParameters || kind == MemoryKind::kGradients ||
           kind == MemoryKind::kOptimizer)) {
        return true;
      }
    }
  }
  return false;
}

PeakSplit SplitPeak(const Plan& plan, const RankSummary& rank) {
  const Peak peak = ExplainPeak(plan, rank.rank);
  const KindShares kinds = RollUpKinds(plan, rank.rank, peak);
  return {.parameters =
              kinds[MemoryKind::kParameters] + kinds[MemoryKind::kWeights],
          .gradients = kinds[MemoryKind::kGradients],
          .optimizer = kinds[MemoryKind::kOptimizer],
          .activations = kinds[MemoryKind::kActivations] +
                         kinds[MemoryKind::kState] + kinds[MemoryKind::kCache],
          .communication = kinds[MemoryKind::kCommunication],
          .unused = rank.arena_bytes - peak.peak.bytes};
}

// For a plan that does not record them. Only the finished gradients meet the
// optimizer's buffers in a step.
int64_t GradientBytesOfUpdate(const Program& program) {
  std::vector<bool> counted(program.buffers.size());
  const auto holds = [&](const fb::Operand& operand, MemoryKind kind) {
    return operand.access() != Access::kAbsent &&
           DeclaredKind(program, program.BufferOf(operand)) == kind;
  };
  int64_t bytes = 0;
  for (const fb::Step& step : program.steps) {
    const auto operands = program.OperandsOf(step);
    if (std::ranges::none_of(operands, [&](const fb::Operand& operand) {
          return holds(operand, MemoryKind::kOptimizer);
        })) {
      continue;
    }
    for (const fb::Operand& operand : operands) {
      if (!holds(operand, MemoryKind::kGradients)) continue;
      const uint32_t buffer = program.BufferOf(operand);
      if (counted[buffer]) continue;
      counted[buffer] = true;
      bytes = std::min(bytes + program.buffers[buffer].size(), kMaxBytes);
    }
  }
  return bytes;
}

// With the first rank that runs it.
RankSummary SummarizeProgram(const Plan& plan, uint32_t rank, bool trains) {
  const Program program = plan.ProgramOfRank(rank);
  const fb::Program& table = *program.table;
  RankSummary summary{.rank = rank,
                      .program = plan.root().ranks()->Get(rank)->program(),
                      .as_given_bytes = table.as_given_bytes(),
                      .lower_bound_bytes = table.lower_bound_bytes(),
                      .weight_bytes = table.weight_bytes(),
                      .state_bytes = table.state_bytes(),
                      .workspace_bytes = table.workspace_bytes(),
                      .optimal = table.optimal(),
                      .ending = table.ending(),
                      .work_limit = table.work_limit(),
                      .host_bytes = table.host_bytes(),
                      .applied_bytes = table.applied_bytes(),
                      .stored_weight_bytes = table.stored_weight_bytes(),
                      .smallest_bytes = table.smallest_bytes()};
  for (const fb::Pool* pool : *table.pools())
    summary.arena_bytes += pool->size();
  for (const fb::Buffer& buffer : program.buffers) {
    if (buffer.space() == Space::kCaller)
      summary.external_bytes += buffer.size();
  }
  // Older plans record no floor.
  summary.floor_bytes = summary.optimal ? summary.arena_bytes
                                        : std::max(table.floor_bytes(),
                                                   summary.lower_bound_bytes);
  summary.total_bytes =
      summary.arena_bytes + summary.weight_bytes + summary.state_bytes;
  const Names names(plan, program);
  AddRewrites(program, names, summary);
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    if (program.steps[i].op() == Op::kOpaque) {
      ++summary.opaque_operators[names.Operator(i)];
    }
  }
  AddTraffic(plan, program, summary);
  const KindShares resident = RollUpKinds(plan, rank, {});
  summary.cache_bytes = resident[MemoryKind::kCache];
  if (resident[MemoryKind::kOptimizer] > 0) {
    summary.sharded = {
        .parameters = resident[MemoryKind::kParameters],
        .gradients =
            table.gradient_bytes()
                ? std::clamp<int64_t>(*table.gradient_bytes(), 0, kMaxBytes)
                : GradientBytesOfUpdate(program),
        .optimizer = resident[MemoryKind::kOptimizer]};
  }
  if (trains) summary.peak_split = SplitPeak(plan, summary);
  return summary;
}

Verdict Judge(const std::vector<RankSummary>& ranks, Verdict::Limit limit,
              int64_t allowed_bytes, int64_t RankSummary::* needed) {
  const RankSummary& worst = *std::ranges::max_element(ranks, {}, needed);
  int64_t least_bytes = 0;
  for (const RankSummary& rank : ranks) {
    least_bytes = std::max(least_bytes,
                           rank.*needed - rank.arena_bytes + rank.floor_bytes);
  }
  const bool proved = least_bytes > allowed_bytes;
  const bool searched = worst.ending != fb::Ending::kNotSearched;
  const int64_t missed_bytes =
      (proved && searched ? least_bytes : worst.*needed) - allowed_bytes;
  return {limit,         worst.rank, allowed_bytes,
          worst.*needed, proved,     std::max<int64_t>(missed_bytes, 0)};
}

// One verdict for each pool that has a size.
void JudgePools(const Plan& plan, std::vector<Verdict>& verdicts) {
  std::map<size_t, Verdict> by_tier;
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const Program program = plan.ProgramOfRank(rank);
    const std::vector<TierUse> uses = TierUses(plan, program);
    for (size_t i = 0; i < uses.size(); ++i) {
      const auto [tier, bytes] = uses[i];
      if (!tier->capacity()) continue;
      Verdict& verdict = by_tier[i];
      verdict.limit = Verdict::Limit::kPool;
      verdict.pool = Printable(tier->name()->string_view());
      verdict.allowed_bytes = *tier->capacity();
      verdict.proved |=
          bytes > verdict.allowed_bytes && program.table->tiers_too_small();
      if (bytes <= verdict.needed_bytes) continue;
      verdict.rank = rank;
      verdict.needed_bytes = bytes;
      verdict.shortfall_bytes =
          std::max<int64_t>(bytes - verdict.allowed_bytes, 0);
    }
  }
  for (const auto& [tier, verdict] : by_tier) verdicts.push_back(verdict);
}

// Everything but `required_bytes`, the verdicts and the scope.
Summary SummarizeRanks(const Plan& plan) {
  const bool trains = HoldsTrainingBuffers(plan);
  std::vector<std::optional<RankSummary>> programs(plan.program_count());
  Summary summary;
  summary.ranks.reserve(plan.rank_count());
  for (uint32_t i = 0; i < plan.rank_count(); ++i) {
    auto& program = programs[plan.root().ranks()->Get(i)->program()];
    if (!program) program = SummarizeProgram(plan, i, trains);
    summary.ranks.emplace_back(*program).rank = i;
  }
  summary.peak_rank =
      std::ranges::max_element(summary.ranks, {}, [](const RankSummary& rank) {
        return rank.total_bytes + rank.workspace_bytes;
      })->rank;
  return summary;
}

void JudgeRanks(const Plan& plan, std::optional<int64_t> capacity,
                Summary& summary) {
  const fb::Options& options = *plan.root().options();
  for (RankSummary& rank : summary.ranks) {
    rank.required_bytes = rank.total_bytes + rank.workspace_bytes +
                          rank.library_bytes + options.reserve() -
                          (options.weights_in_rom() ? rank.weight_bytes : 0);
  }
  if (const auto budget = options.arena_budget()) {
    summary.verdicts.push_back(Judge(summary.ranks,
                                     Verdict::Limit::kArenaBudget, *budget,
                                     &RankSummary::arena_bytes));
  }
  if (!capacity) capacity = options.capacity();
  if (capacity) {
    summary.verdicts.push_back(Judge(summary.ranks, Verdict::Limit::kCapacity,
                                     *capacity, &RankSummary::required_bytes));
  }
  JudgePools(plan, summary.verdicts);
}

}  // namespace

bool RankSummary::updates_early() const {
  return std::ranges::count(rewrites, fb::RewriteKind::kEarlyUpdate,
                            &RewriteSummary::kind) > 0;
}

bool Summary::fits() const {
  return std::ranges::all_of(verdicts, &Verdict::fits);
}

Summary Summarize(const Plan& plan, std::optional<int64_t> capacity) {
  Summary summary = SummarizeRanks(plan);
  JudgeRanks(plan, capacity, summary);
  summary.scope = FindScope(plan, summary);
  return summary;
}

Summary SummarizeRun(const Plan& plan, const std::string& device,
                     std::span<const MeasuredOverhead> measured) {
  const fb::Options& options = *plan.root().options();
  if (options.target() != fb::Target::kNone &&
      options.target() != fb::Target::kCpu) {
    return Summarize(plan);
  }
  Summary summary = SummarizeRanks(plan);
  for (RankSummary& rank : summary.ranks) {
    rank.workspace_bytes = measured[rank.rank].workspace_bytes;
    rank.library_bytes = std::max<int64_t>(
        measured[rank.rank].library_bytes - options.reserve(), 0);
  }
  JudgeRanks(plan, std::nullopt, summary);
  summary.scope = FindScope(plan, summary, device);
  return summary;
}

}  // namespace memplan
