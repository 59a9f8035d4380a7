#include "profiler/report/summary.h"

#include <algorithm>

#include "llvm/ADT/StringExtras.h"
#include "profiler/report/buffer_facts.h"
#include "profiler/report/rollups.h"
#include "profiler/report/settings.h"
#include "profiler/verify/verify.h"
#include "runtime/session/firmware.h"
#include "runtime/session/names.h"
#include "schema/hosts.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

// Over N members, a collective sends (N - 1) / N of its larger operand, but an
// all-reduce twice that, as a ring does.
int64_t SentByStep(const Program& program, const fb::Step& step) {
  int64_t read_bytes = 0;
  int64_t largest_bytes = 0;
  for (const fb::Operand& operand : program.OperandsOf(step)) {
    const OperandLayout layout = program.LayoutOf(operand);
    const int64_t bytes = Extent(layout).size();
    largest_bytes = std::max(largest_bytes, bytes);
    if (Reads(layout.access)) {
      read_bytes = std::min(read_bytes + bytes, kMaxBytes);
    }
  }
  if (step.op() == Op::kExchange) return read_bytes;
  const int64_t members =
      program.communicators[program.AttributesOf(step).communicator()].size();
  const int64_t moved = largest_bytes * (step.op() == Op::kAllReduce ? 2 : 1);
  return moved - moved / members;
}

void AddTraffic(const Plan& plan, const Program& program,
                RankSummary& summary) {
  // Whoever made such a program has turned what sends into primitives.
  const bool lowered = IsFromConfig(plan) || !program.communicators.empty();
  summary.sent_bytes = 0;
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    int64_t bytes = 0;
    bool known = true;
    for (const fb::Step& step : program.steps.subspan(
             entry->steps()->begin(), entry->steps()->count())) {
      if (Communicates(step.op())) {
        bytes = std::min(bytes + SentByStep(program, step), kMaxBytes);
      } else if (step.op() == Op::kOpaque) {
        known &=
            lowered &&
            !IsCollective(program.AttributesOf(step).kernel()->string_view());
      }
    }
    const auto sent = known ? std::optional(bytes) : std::nullopt;
    summary.sent_by_entry.push_back(sent);
    summary.sent_bytes = sent && summary.sent_bytes
                             ? std::max(summary.sent_bytes, sent)
                             : std::nullopt;
  }
}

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

bool HoldsTrainingBuffers(const Plan& plan) {
  // Inference may have parameters in its arena too, as it casts them.
  const bool infers =
      IsFromConfig(plan) && SettingText(plan, "mode") != "train";
  for (uint32_t index = 0; index < plan.program_count(); ++index) {
    const Program program = plan.program(index);
    if (program.table->roles() == nullptr) continue;
    for (uint32_t i = 0; i < program.buffers.size(); ++i) {
      const MemoryKind kind =
          DeclaredKind(program, i).value_or(MemoryKind::kState);
      if (program.buffers[i].space() != Space::kWeight &&
          ((kind == MemoryKind::kParameters && !infers) ||
           kind == MemoryKind::kGradients || kind == MemoryKind::kOptimizer)) {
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
                      .program = plan.ProgramIndex(rank),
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
                      .smallest_bytes = table.smallest_bytes(),
                      .balanced_arena_bytes = table.balanced_arena_bytes()};
  for (const fb::Pool* pool : *table.pools())
    summary.arena_bytes += pool->size();
  for (const fb::Buffer& buffer : program.buffers) {
    if (buffer.space() == Space::kCaller)
      summary.external_bytes += buffer.size();
  }
  summary.floor_bytes = summary.optimal ? summary.arena_bytes
                                        : std::max(table.floor_bytes(),
                                                   summary.lower_bound_bytes);
  summary.total_bytes =
      summary.arena_bytes + summary.weight_bytes + summary.state_bytes;
  const fb::Options& options = *plan.root().options();
  if (options.host() != fb::Host::kMemplan) {
    summary.needs = ReadNeeds(program);
    if (!summary.needs.empty()) {
      summary.stored_weight_bytes = std::clamp<int64_t>(
          summary.stored_weight_bytes.value_or(0), 0, kMaxBytes);
      if (TraitsOf(options.host()).has_tensor_arena()) {
        summary.tensor_arena_bytes = LargestNeed(summary.needs).bytes;
      }
    }
  } else if (TraitsOf(options.target()).is_firmware) {
    const Firmware firmware = FirmwareOf(plan, rank);
    summary.runtime_bytes = firmware.runtime_bytes;
    summary.flash_bytes = firmware.flash_bytes;
  }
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

// Puts the host's whole need in place of memplan's placement.
void JudgeNeeds(const fb::Options& options, const RankSummary& rank,
                HostFigure figure, Verdict& verdict) {
  const bool capacity = verdict.limit == Verdict::Limit::kCapacity;
  const bool refused = !ListRefusals(rank.needs).empty();
  if (rank.needs.empty() || figure == HostFigure::kPlacement ||
      !(capacity || refused || rank.tensor_arena_bytes)) {
    return;
  }
  const bool unknown = !ListUnknowns(rank.needs).empty();
  verdict.figure = figure;
  verdict.needed_bytes = rank.NeedBytes(figure);
  if (capacity) {
    verdict.needed_bytes +=
        rank.required_bytes - rank.NeedBytes(HostFigure::kAsItIs);
  } else if (unknown) {
    verdict.needed_bytes += options.reserve();
  }
  verdict.shortfall_bytes =
      std::max<int64_t>(verdict.needed_bytes - verdict.allowed_bytes, 0);
  if (refused) {
    verdict.obstacle = Verdict::Obstacle::kRefused;
  } else if (unknown && options.reserve() == 0) {
    verdict.obstacle = Verdict::Obstacle::kUnknown;
  }
  verdict.proved = refused;
}

// One verdict for each pool that has a size.
void JudgePools(const Plan& plan, std::vector<Verdict>& verdicts) {
  std::map<size_t, Verdict> by_pool;
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const Program program = plan.ProgramOfRank(rank);
    const std::vector<TierUse> uses = TierUses(plan, program);
    for (size_t i = 0; i < uses.size(); ++i) {
      const auto [tier, bytes] = uses[i];
      if (!tier->capacity()) continue;
      Verdict& verdict = by_pool[i];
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
  for (const auto& [index, verdict] : by_pool) verdicts.push_back(verdict);
}

// Everything but `required_bytes`, the verdicts and the scope.
Summary SummarizeRanks(const Plan& plan) {
  const bool trains = HoldsTrainingBuffers(plan);
  std::vector<std::optional<RankSummary>> programs(plan.program_count());
  Summary summary;
  summary.ranks.reserve(plan.rank_count());
  for (uint32_t i = 0; i < plan.rank_count(); ++i) {
    auto& program = programs[plan.ProgramIndex(i)];
    if (!program) program = SummarizeProgram(plan, i, trains);
    summary.ranks.emplace_back(*program).rank = i;
  }
  summary.peak_rank =
      std::ranges::max_element(summary.ranks, {}, [](const RankSummary& rank) {
        return rank.total_bytes + rank.workspace_bytes;
      })->rank;
  return summary;
}

Scope ScopeOfHost(const HostTraits& host, const RankSummary& rank,
                  const Judging& judging) {
  Scope scope{.runtime = host.name};
  if (rank.needs.empty() || judging.for_budget == HostFigure::kPlacement ||
      judging.for_capacity == HostFigure::kPlacement) {
    scope.holds_for = Format("the tensors that {0} plans", host.title);
    scope.not_counted = {"the rest of its memory, which a new plan counts"};
    return scope;
  }
  scope.target = LargestNeed(rank.needs).target;
  std::vector<std::string> targets;
  for (const TargetNeed& need : rank.needs) targets.push_back(need.target);
  std::string where = "on each of " + llvm::join(targets, ", ");
  for (const HostTarget& row : host.targets) {
    if (targets.size() == 1 && scope.target == TraitsOf(row.target).name) {
      where = row.holds_for;
    }
  }
  scope.holds_for = Format("{0} {1}", host.title, where);
  if (*host.not_counted != '\0') scope.not_counted = {host.not_counted};
  return scope;
}

Scope ScopeOfOurs(const Plan& plan, const Summary& summary,
                  const std::string& measured_on) {
  const TargetTraits& target = TraitsOf(plan.root().options()->target());
  const bool on_gpu = !measured_on.empty() && measured_on != "cpu";
  Scope scope{"memplan", target.name, "memplan's runtime"};
  if (!measured_on.empty()) {
    scope.target = Printable(measured_on);
    scope.holds_for +=
        " as measured on " + (on_gpu ? scope.target : "this CPU");
  } else {
    if (target.holds_for != nullptr) scope.holds_for += target.holds_for;
    if (!target.knows_workspace)
      scope.not_counted.emplace_back("kernel workspace");
  }
  const auto add = [&](const char* item, auto applies) {
    if (std::ranges::none_of(summary.ranks, applies)) return false;
    scope.not_counted.emplace_back(item);
    return true;
  };
  if (target.is_firmware) {
    scope.not_counted.emplace_back("your own code, data and stack");
  } else {
    scope.not_counted.emplace_back(on_gpu ? "the GPU's context"
                                          : "library memory");
    scope.not_counted.emplace_back("code, stacks and the plan itself");
  }
  if (add("opaque operators' temporaries", [](const RankSummary& rank) {
        return !rank.opaque_operators.empty();
      })) {
    scope.holds_for +=
        ", and only with your own kernels for its opaque operators, which "
        "memplan cannot run";
  }
  add("external inputs",
      [](const RankSummary& rank) { return rank.external_bytes > 0; });
  add("NCCL's and MPI's buffers",
      [](const RankSummary& rank) { return rank.sent_bytes > 0; });
  add("any optimizer that the training graph does not contain",
      [&](const RankSummary& rank) {
        return plan.program(rank.program).table->gradient_bytes() &&
               !rank.sharded;
      });
  add("gradient clipping, which `early_update` rules out",
      [](const RankSummary& rank) { return rank.updates_early(); });
  if (measured_on.empty() && target.not_counted != nullptr) {
    scope.not_counted.emplace_back(target.not_counted);
  }
  return scope;
}

// `measured_on` names the device whose measurements the ranks hold, if any.
Scope FindScope(const Plan& plan, const Summary& summary,
                const Judging& judging, const std::string& measured_on) {
  const fb::Host host = plan.root().options()->host();
  if (host != fb::Host::kMemplan) {
    return ScopeOfHost(TraitsOf(host), summary.peak(), judging);
  }
  if (plan.ProgramOfRank(summary.peak_rank).is_buffer_list()) {
    return {.holds_for =
                "the listed buffers alone, in any runtime that applies these "
                "offsets"};
  }
  return ScopeOfOurs(plan, summary, measured_on);
}

void JudgeRanks(const Plan& plan, const Judging& judging,
                const std::string& measured_on, Summary& summary) {
  const fb::Options& options = *plan.root().options();
  for (RankSummary& rank : summary.ranks) {
    rank.required_bytes = rank.total_bytes + rank.workspace_bytes +
                          rank.library_bytes + rank.runtime_bytes +
                          options.reserve() -
                          (options.weights_in_rom() ? rank.weight_bytes : 0);
    if (!rank.needs.empty() && judging.for_capacity != HostFigure::kPlacement) {
      rank.required_bytes =
          rank.NeedBytes(HostFigure::kAsItIs) + options.reserve() +
          (options.weights_in_rom() ? 0 : rank.stored_weight_bytes.value_or(0));
    }
    if (rank.flash_bytes)
      rank.ram_bytes = rank.required_bytes - options.reserve();
  }
  if (const auto budget = options.arena_budget()) {
    summary.verdicts.push_back(Judge(summary.ranks,
                                     Verdict::Limit::kArenaBudget, *budget,
                                     &RankSummary::arena_bytes));
    JudgeNeeds(options, summary.peak(), judging.for_budget,
               summary.verdicts.back());
  }
  std::optional<int64_t> capacity = judging.capacity;
  if (!capacity) capacity = options.capacity();
  if (capacity) {
    summary.verdicts.push_back(Judge(summary.ranks, Verdict::Limit::kCapacity,
                                     *capacity, &RankSummary::required_bytes));
    JudgeNeeds(options, summary.peak(), judging.for_capacity,
               summary.verdicts.back());
  }
  JudgePools(plan, summary.verdicts);
  summary.scope = FindScope(plan, summary, judging, measured_on);
}

}  // namespace

bool RankSummary::updates_early() const {
  return std::ranges::count(rewrites, fb::RewriteKind::kEarlyUpdate,
                            &RewriteSummary::kind) > 0;
}

int64_t RankSummary::NeedBytes(HostFigure figure) const {
  int64_t bytes = 0;
  for (const TargetNeed& need : needs) {
    bytes = std::max(bytes, figure == HostFigure::kApplied
                                ? need.applied_bytes.value_or(need.bytes)
                                : need.bytes);
  }
  return bytes;
}

bool Summary::fits() const {
  return std::ranges::all_of(verdicts, &Verdict::fits);
}

Summary Summarize(const Plan& plan, const Judging& judging) {
  Summary summary = SummarizeRanks(plan);
  JudgeRanks(plan, judging, "", summary);
  return summary;
}

Summary SummarizeRun(const Plan& plan, const std::string& device,
                     std::span<const MeasuredOverhead> measured) {
  const fb::Options& options = *plan.root().options();
  if (options.target() != fb::Target::kNone &&
      !TraitsOf(options.target()).is_cpu) {
    return Summarize(plan);
  }
  Summary summary = SummarizeRanks(plan);
  for (RankSummary& rank : summary.ranks) {
    rank.workspace_bytes = measured[rank.rank].workspace_bytes;
    rank.library_bytes = std::max<int64_t>(
        measured[rank.rank].library_bytes - options.reserve(), 0);
  }
  JudgeRanks(plan, {}, device, summary);
  return summary;
}

std::string DescribeScope(const Scope& scope) {
  std::string text = "This holds for " + scope.holds_for + '.';
  if (scope.not_counted.empty()) return text;
  return text + " Not counted: " + llvm::join(scope.not_counted, "; ") + '.';
}

}  // namespace memplan
