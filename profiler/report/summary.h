// A plan's figures, and whether they meet the limits that it was made under.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "profiler/report/host_needs.h"
#include "runtime/core/plan.h"

namespace memplan {

// See Rewrite in plan.fbs.
struct RewriteSummary {
  fb::RewriteKind kind = fb::RewriteKind::kDeadCode;
  // For each place, its module, or else the name of its node; may be empty.
  // Shared by the ranks of a program, and never null.
  std::shared_ptr<const std::vector<std::string>> sites;
  int64_t saved_bytes = 0;
  // As a share of the model's own arithmetic. Never negative.
  double extra_flops_ratio = 0;
};

// A training rank's total, in bytes, with the arena as it is at its peak.
struct PeakSplit {
  int64_t parameters = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  // With any state that is none of the others.
  int64_t activations = 0;
  int64_t communication = 0;
  int64_t unused = 0;

  bool operator==(const PeakSplit&) const = default;
};

// What a training rank owns of each kind, in bytes, whenever that is live.
struct ShardedSizes {
  // Those in the state, not their gathered copies.
  int64_t parameters = 0;
  // Those that the optimizer reads.
  int64_t gradients = 0;
  int64_t optimizer = 0;

  int64_t total() const { return parameters + gradients + optimizer; }
};

// What a limit on a host's model is compared with.
enum class HostFigure : uint8_t {
  // memplan's placement alone, as for any other plan.
  kPlacement,
  // The largest of the host's needs, for the file as it is or after `apply`.
  kAsItIs,
  kApplied,
};

struct RankSummary {
  uint32_t rank = 0;
  uint32_t program = 0;
  int64_t as_given_bytes = 0;
  int64_t lower_bound_bytes = 0;
  // Of all pools together.
  int64_t arena_bytes = 0;
  // Proved: no placement has a smaller arena. At least the lower bound.
  int64_t floor_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;
  // Within the state.
  int64_t cache_bytes = 0;
  // Inputs in the caller's own memory, which are not in the total.
  int64_t external_bytes = 0;
  int64_t total_bytes = 0;
  // Of the target's kernels.
  int64_t workspace_bytes = 0;
  // What a GPU's libraries were measured to take beyond the reserve.
  int64_t library_bytes = 0;
  // Of firmware: the instance, the statics and the stack.
  int64_t runtime_bytes = 0;
  // The total, those three and the reserve, less any weights in ROM. With
  // `needs`, the largest of them and the reserve, and the file unless in ROM.
  int64_t required_bytes = 0;
  // All that firmware takes of each; the RAM is the above less the reserve.
  std::optional<int64_t> flash_bytes;
  std::optional<int64_t> ram_bytes;
  bool optimal = false;
  fb::Ending ending = fb::Ending::kNotSearched;
  // 0 if work was not counted.
  int64_t work_limit = 0;
  // See Program in plan.fbs.
  std::optional<int64_t> host_bytes;
  std::optional<int64_t> applied_bytes;
  std::optional<int64_t> stored_weight_bytes;
  std::vector<TargetNeed> needs;
  // The largest of those, if the host takes it as one array.
  std::optional<int64_t> tensor_arena_bytes;
  // How often each occurs.
  std::map<std::string, int64_t> opaque_operators;
  std::vector<RewriteSummary> rewrites;
  // Of all the rewrites together.
  double extra_flops_ratio = 0;
  std::optional<int64_t> smallest_bytes;
  std::optional<int64_t> balanced_arena_bytes;
  // What it sends in one call: at most, and by entry point. Nothing where an
  // opaque operator might send as well.
  std::optional<int64_t> sent_bytes;
  std::vector<std::optional<int64_t>> sent_by_entry;
  // Where the plan has parameters, gradients or an optimizer that change.
  std::optional<PeakSplit> peak_split;
  // Where it has an optimizer.
  std::optional<ShardedSizes> sharded;

  bool updates_early() const;
  // What `bytes`, which include the arena, would be under balanced routing.
  std::optional<int64_t> IfBalanced(int64_t bytes) const {
    if (!balanced_arena_bytes) return std::nullopt;
    return bytes - arena_bytes + *balanced_arena_bytes;
  }
  // The largest of `needs`.
  int64_t NeedBytes(HostFigure figure) const;
};

// How a rank stands against --arena-budget, --capacity or a pool's size.
struct Verdict {
  enum class Limit { kArenaBudget, kCapacity, kPool };
  // The host cannot run the model, or nothing is reserved for a part of its
  // need that is unknown.
  enum class Obstacle { kNone, kRefused, kUnknown };

  Limit limit = Limit::kCapacity;
  // The rank that needs the most.
  uint32_t rank = 0;
  int64_t allowed_bytes = 0;
  int64_t needed_bytes = 0;
  // No placement of this schedule could fit.
  bool proved = false;
  // Where a search has proved that, by how much even the floor misses;
  // otherwise by how much this placement does.
  int64_t shortfall_bytes = 0;
  // Of kPool.
  std::string pool;
  HostFigure figure = HostFigure::kPlacement;
  Obstacle obstacle = Obstacle::kNone;

  bool fits() const {
    return obstacle == Obstacle::kNone && needed_bytes <= allowed_bytes;
  }
  // Whether a smaller model would help.
  bool is_too_large() const {
    return obstacle != Obstacle::kRefused && needed_bytes > allowed_bytes;
  }
};

// Where the figures and the verdicts hold.
struct Scope {
  // Each is empty if the plan names none.
  std::string runtime;
  std::string target;
  // Both in words, with any condition.
  std::string holds_for;
  // Memory that a run needs and a plan cannot know.
  std::vector<std::string> not_counted;
};

// Whole sentences, on one line.
std::string DescribeScope(const Scope& scope);

struct Summary {
  std::vector<RankSummary> ranks;
  // The first with the largest total and workspace.
  uint32_t peak_rank = 0;
  std::vector<Verdict> verdicts;
  Scope scope;

  const RankSummary& peak() const { return ranks[peak_rank]; }
  bool fits() const;
};

struct Judging {
  // In place of the plan's own.
  std::optional<int64_t> capacity;
  // These two are for a plan that has a host's needs. A budget asks for a
  // smaller model, and a capacity whether this one fits.
  HostFigure for_budget = HostFigure::kApplied;
  HostFigure for_capacity = HostFigure::kAsItIs;
};

Summary Summarize(const Plan& plan, const Judging& judging = {});

// What a run of one rank took beside its arena, weights and state.
struct MeasuredOverhead {
  int64_t workspace_bytes = 0;
  int64_t library_bytes = 0;
};

// Judges those, one for each rank, in place of what the plan expected. A plan
// for firmware or for custom kernels keeps its own verdicts.
Summary SummarizeRun(const Plan& plan, const std::string& device,
                     std::span<const MeasuredOverhead> measured);

}  // namespace memplan
