#include "planner/driver/schedules.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringSet.h"
#include "planner/analysis/lifetimes.h"
#include "planner/driver/assembly.h"
#include "planner/driver/parked_nodes.h"
#include "planner/driver/shrink.h"
#include "planner/driver/target.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// How often rewrites may be redone because their placement missed the budget.
constexpr int kRetries = 3;

// Whether the graph may tile less well than it did, or need more workspace.
// Fusion is not such a rewrite, since a budget would begin with it anyway.
bool MayCostMemory(const std::vector<fb::RewriteT>& rewrites) {
  using enum fb::RewriteKind;
  constexpr fb::RewriteKind kKinds[] = {
      kPadFolding, kConstantFolding, kScaleFolding, kChannelsLast, kWinograd};
  return llvm::any_of(rewrites, [&](const fb::RewriteT& rewrite) {
    return llvm::is_contained(kKinds, rewrite.kind);
  });
}

// Keeps the best of the schedules that are offered to it.
class Candidates {
 public:
  Candidates(int64_t alignment, std::optional<int64_t> budget_bytes,
             const PlanOptions& options, LayoutSearch& search)
      : alignment_(alignment),
        budget_bytes_(budget_bytes),
        options_(options),
        search_(search) {}

  // From now on a schedule is slower, and so must be smaller to be taken.
  void PreferEarlier() { prefers_earlier_ = true; }

  llvm::Error Offer(Draft draft, Effort effort) {
    if (prefers_earlier_ && !options_.capacity &&
        draft.peak_bytes >= arena_bytes()) {
      return llvm::Error::success();
    }
    MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task, TaskFor(draft.graph, alignment_));
    task.stored.workspace_bytes = WorkspaceBytes(draft.graph, options_);
    MEMPLAN_ASSIGN_OR_RETURN(ArenaLayout layout,
                             search_.Place(std::move(task), effort));
    layout.rewrites = std::move(draft.rewrites);
    stopped_ = layout.ending == fb::Ending::kTimeLimit ||
               layout.ending == fb::Ending::kInterrupted;
    if (!best_ ||
        Charged(layout) + (prefers_earlier_ ? 1 : 0) <= arena_bytes()) {
      best_ = {std::move(draft.graph), std::move(layout)};
    }
    return llvm::Error::success();
  }

  // Whether it is worth, and allowed, to look for an arena of at most `bytes`.
  bool Misses(int64_t bytes) const {
    return !best_ || (!stopped_ && arena_bytes() > bytes);
  }

  // Whether a schedule without the rewrites for speed might take less.
  bool MayImprove() const {
    const ArenaLayout& layout = best_->layout;
    return layout.placement.total_bytes > layout.placement.live_peak_bytes ||
           MayCostMemory(layout.rewrites);
  }

  int64_t arena_bytes() const { return Charged(best_->layout); }
  Scheduled Best() && { return *std::move(best_); }

 private:
  // The arena, and what the schedule takes from the room that the budget
  // assumed. Under a capacity, a rewrite can change that by its workspace.
  int64_t Charged(const ArenaLayout& layout) const {
    const std::optional<int64_t> room = ArenaRoom(layout.stored, options_);
    return layout.placement.total_bytes + (room ? *budget_bytes_ - *room : 0);
  }

  int64_t alignment_;
  std::optional<int64_t> budget_bytes_;
  const PlanOptions& options_;
  LayoutSearch& search_;
  std::optional<Scheduled> best_;
  bool stopped_ = false;
  bool prefers_earlier_ = false;
};

// A buffer that no allocation could hold may yet be tiled, so this aims lower
// for as long as there is one.
Draft UnderCap(const Shrinker& shrinker, Draft draft,
               std::optional<int64_t> cap_bytes) {
  const auto is_too_large = [&](const Storage& storage) {
    return storage.space == Space::kArena && storage.size_bytes() > *cap_bytes;
  };
  while (cap_bytes && std::ranges::any_of(draft.graph.storages, is_too_large)) {
    Draft next = shrinker.Within(draft.peak_bytes / 8 * 7);
    if (next.peak_bytes >= draft.peak_bytes) break;
    draft = std::move(next);
  }
  return draft;
}

// Searches hard before it changes any arithmetic. After that, rewriting a
// little more is quicker than a long search, which is left for last.
llvm::Error MeetBudget(const Shrinker& shrinker, int64_t budget_bytes,
                       std::optional<int64_t> cap_bytes,
                       Candidates& candidates) {
  int64_t goal_bytes = budget_bytes;
  const auto offer = [&](const Draft& draft, Effort effort) {
    return candidates.Offer(
        shrinker.Finish(UnderCap(shrinker, draft, cap_bytes)), effort);
  };
  const Draft& by_default = shrinker.by_default();
  const bool may_fit = shrinker.FinishedPeak(by_default) <= budget_bytes;
  if (may_fit) {
    MEMPLAN_RETURN_IF_ERROR(offer(by_default, Effort::kFull));
    goal_bytes =
        by_default.peak_bytes - (candidates.arena_bytes() - budget_bytes);
  }
  std::optional<Draft> last;
  for (int retry = 0; retry <= kRetries && candidates.Misses(budget_bytes);
       ++retry) {
    Draft draft = retry < kRetries
                      ? shrinker.Within(std::max<int64_t>(goal_bytes, 0))
                      : shrinker.Smallest();
    const Draft& before = last ? *last : by_default;
    const bool placed = last || may_fit;
    if (placed && draft.peak_bytes >= before.peak_bytes) break;
    last = std::move(draft);
    if (last->peak_bytes > budget_bytes) break;
    MEMPLAN_RETURN_IF_ERROR(offer(*last, Effort::kQuick));
    goal_bytes = last->peak_bytes - (candidates.arena_bytes() - budget_bytes);
  }
  if (!last || !candidates.Misses(budget_bytes)) return llvm::Error::success();
  return offer(*last, Effort::kFull);
}

// Of the graph and of the dearest variant that is within the arithmetic
// allowed.
llvm::Expected<Draft> SmallestOf(const Shrinker& shrinker,
                                 std::span<const GraphVariant> variants,
                                 std::optional<int64_t> cap_bytes) {
  Draft best = UnderCap(shrinker, shrinker.Smallest(), cap_bytes);
  for (const GraphVariant& make : llvm::reverse(variants)) {
    MEMPLAN_ASSIGN_OR_RETURN(Graph graph, make());
    const Shrinker variant = shrinker.From(std::move(graph));
    if (variant.by_default().flops > variant.smallest_flops()) continue;
    Draft draft = UnderCap(variant, variant.Smallest(), cap_bytes);
    if (draft.peak_bytes < best.peak_bytes) best = std::move(draft);
    break;
  }
  return best;
}

// Offers the schedules that the options call for.
llvm::Error OfferSchedules(const Shrinker& shrinker,
                           std::span<const GraphVariant> variants,
                           std::optional<int64_t> budget_bytes,
                           const PlanOptions& options, Candidates& candidates) {
  if (options.smallest) {
    MEMPLAN_ASSIGN_OR_RETURN(
        Draft smallest, SmallestOf(shrinker, variants, options.max_allocation));
    MEMPLAN_RETURN_IF_ERROR(
        candidates.Offer(shrinker.Finish(std::move(smallest)), Effort::kFull));
  }
  if (budget_bytes && candidates.Misses(*budget_bytes)) {
    MEMPLAN_RETURN_IF_ERROR(MeetBudget(shrinker, *budget_bytes,
                                       options.max_allocation, candidates));
  }
  for (const GraphVariant& make : variants) {
    if (!budget_bytes || !candidates.Misses(*budget_bytes)) break;
    MEMPLAN_ASSIGN_OR_RETURN(Graph graph, make());
    MEMPLAN_RETURN_IF_ERROR(MeetBudget(shrinker.From(std::move(graph)),
                                       *budget_bytes, options.max_allocation,
                                       candidates));
  }
  // A lower peak can still place worse.
  const Draft& by_default = shrinker.by_default();
  if (budget_bytes ||
      !candidates.Misses(options.smallest ? shrinker.FinishedPeak(by_default)
                                          : by_default.peak_bytes)) {
    return llvm::Error::success();
  }
  return candidates.Offer(shrinker.Finish(by_default), Effort::kFull);
}

std::optional<int64_t> BudgetFor(const Shrinker& shrinker, int64_t alignment,
                                 const PlanOptions& options) {
  const Draft& by_default = shrinker.by_default();
  StoredLayout stored = LayOutStored(by_default.graph, alignment);
  if (options.capacity) {
    stored.workspace_bytes =
        WorkspaceBytes(shrinker.hastens() ? shrinker.Finish(by_default).graph
                                          : by_default.graph,
                       options);
  }
  return ArenaBudget(stored, options);
}

// The live peak that `min` would reach.
llvm::Expected<int64_t> EstimateSmallest(
    const Shrinker& shrinker, std::span<const GraphVariant> variants) {
  MEMPLAN_ASSIGN_OR_RETURN(const Draft smallest,
                           SmallestOf(shrinker, variants, std::nullopt));
  const int64_t bytes = shrinker.FinishedPeak(smallest);
  if (!MayCostMemory(smallest.rewrites)) return bytes;
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t plain_bytes,
                           EstimateSmallest(shrinker.Plain(), variants));
  return std::min(bytes, plain_bytes);
}

llvm::Expected<Scheduled> Rewrite(Shrinker shrinker,
                                  llvm::function_ref<Graph()> given,
                                  std::span<const GraphVariant> variants,
                                  int64_t as_given_bytes, int64_t alignment,
                                  const PlanOptions& options,
                                  LayoutSearch& search) {
  const Draft& by_default = shrinker.by_default();
  std::optional<int64_t> budget_bytes = BudgetFor(shrinker, alignment, options);
  if (options.capacity && shrinker.hastens() &&
      shrinker.FinishedPeak(by_default) > *budget_bytes) {
    const Shrinker spared = shrinker.SparingWorkspace();
    if (const auto room = BudgetFor(spared, alignment, options);
        room > budget_bytes) {
      shrinker = spared;
      budget_bytes = room;
    }
  }
  Candidates candidates(alignment, budget_bytes, options, search);
  MEMPLAN_RETURN_IF_ERROR(
      OfferSchedules(shrinker, variants, budget_bytes, options, candidates));
  if (shrinker.hastens()) {
    candidates.PreferEarlier();
    if (candidates.Misses(budget_bytes.value_or(0)) &&
        candidates.MayImprove()) {
      MEMPLAN_RETURN_IF_ERROR(OfferSchedules(
          shrinker.Plain(), variants, budget_bytes, options, candidates));
    }
  }
  if (candidates.Misses(std::max(as_given_bytes, budget_bytes.value_or(0))) &&
      !shrinker.Finish(by_default).rewrites.empty()) {
    // It may have a buffer over the cap, which the rewrites have removed.
    llvm::consumeError(candidates.Offer(
        {given()}, search.frugal() ? Effort::kQuick : Effort::kFull));
  }
  Scheduled best = std::move(candidates).Best();
  best.layout.as_given_bytes = as_given_bytes;
  best.layout.flops = shrinker.given_flops();
  if (options.estimate_smallest && !options.smallest && !budget_bytes) {
    MEMPLAN_ASSIGN_OR_RETURN(const int64_t bytes,
                             EstimateSmallest(shrinker, variants));
    best.layout.smallest_bytes =
        std::min(bytes, best.layout.placement.live_peak_bytes);
  }
  return best;
}

void RecordSavedWeights(const std::vector<SavedWeight>& saved,
                        Scheduled& scheduled) {
  llvm::StringSet<> kept;
  for (const Storage& storage : scheduled.graph.storages) {
    if (storage.space == Space::kWeight || storage.space == Space::kState) {
      kept.insert(storage.name);
    }
  }
  int64_t total_bytes = 0;
  for (const SavedWeight& weight : saved) {
    const int64_t bytes =
        std::clamp<int64_t>(weight.size_bytes, 0, kMaxBytes - total_bytes);
    total_bytes += bytes;
    if (bytes > 0 && !weight.folded && !kept.contains(weight.name)) {
      scheduled.layout.unread_weights.push_back({weight.name, bytes});
    }
  }
  scheduled.layout.stored_weight_bytes = total_bytes;
}

bool HasBufferRole(const Graph& graph, const Operand& operand,
                   BufferRole role) {
  return operand.present() &&
         graph.storage(operand.tensor.storage).role == role;
}

// Only the finished gradients meet the optimizer's buffers in a node. A whole
// layer's, or one micro-batch's, never do.
int64_t FinishedGradientBytes(const Graph& graph) {
  std::set<StorageId> counted;
  int64_t bytes = 0;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (llvm::none_of(node.operands, [&](const Operand& operand) {
            return HasBufferRole(graph, operand, BufferRole::kOptimizer);
          })) {
        continue;
      }
      for (const Operand& operand : node.operands) {
        if (HasBufferRole(graph, operand, BufferRole::kGradient) &&
            counted.insert(operand.tensor.storage).second) {
          bytes += graph.storage(operand.tensor.storage).size_bytes();
        }
      }
    }
  }
  return bytes;
}

// Whether it changes a parameter or a moment. A count of steps is neither.
bool AppliesUpdate(const Graph& graph, const Node& node) {
  return llvm::any_of(node.operands, [&](const Operand& operand) {
    if (!Writes(operand.access)) return false;
    const Storage& storage = graph.storage(operand.tensor.storage);
    return storage.space == Space::kState &&
           (storage.role == BufferRole::kParameter ||
            (storage.role == BufferRole::kOptimizer && IsFloat(storage.dtype)));
  });
}

// Whether it is more than a cast or an optimizer's arithmetic.
bool CanFindGradient(Op op) {
  return !IsControl(op) && op != Op::kFill && !RulesOf(op).pointwise;
}

// The updates that the work on some gradient now follows.
std::vector<uint32_t> EarlyUpdates(const Graph& given, const Graph& planned) {
  // What the model itself puts off, as the sum of a tied embedding's gradients.
  std::set<OriginId> late;
  for (const EntryPoint& entry : given.entry_points) {
    bool updated = false;
    for (const Node& node : entry.nodes) {
      updated |= AppliesUpdate(given, node);
      if (updated) late.insert(node.origin);
    }
  }
  llvm::SetVector<uint32_t> sites;
  for (const EntryPoint& entry : planned.entry_points) {
    std::vector<uint32_t> updates;
    for (const Node& node : entry.nodes) {
      if (AppliesUpdate(planned, node)) updates.push_back(Index(node.origin));
      if (CanFindGradient(node.op) && !late.contains(node.origin)) {
        sites.insert(updates.begin(), updates.end());
        updates.clear();
      }
    }
  }
  return {sites.begin(), sites.end()};
}

// The live peak if no input is freed before its entry point returns.
int64_t PeakWithInputsHeld(const Graph& graph, const LayoutTask& task) {
  std::vector<int64_t> held_until(graph.storages.size());
  int64_t end = 0;
  for (const EntryPoint& entry : graph.entry_points) {
    end += Duration(entry);
    for (const Port& input : entry.inputs) {
      held_until[Index(input.operand.tensor.storage)] = end;
    }
  }
  Problem held;
  held.buffers.reserve(task.storages.size());
  for (size_t i = 0; i < task.storages.size(); ++i) {
    const Buffer& buffer = task.problem.buffers[i];
    const int64_t until = held_until[Index(task.storages[i])];
    held.buffers.push_back(
        {.live = {buffer.live.begin, std::max(buffer.live.end, until)},
         .size_bytes = buffer.size_bytes});
  }
  return LivePeak(held);
}

}  // namespace

void RecordGivenFacts(const Graph& given, Scheduled& scheduled) {
  if (const auto& saved = scheduled.graph.saved_weights)
    RecordSavedWeights(*saved, scheduled);
  if (!given.training) return;
  scheduled.layout.gradient_bytes = FinishedGradientBytes(given);
  std::vector<uint32_t> sites = EarlyUpdates(given, scheduled.graph);
  if (sites.empty()) return;
  scheduled.layout.rewrites.push_back(
      {.kind = fb::RewriteKind::kEarlyUpdate, .sites = std::move(sites)});
}

llvm::Expected<Scheduled> Schedule(Graph& given,
                                   std::span<const GraphVariant> variants,
                                   int64_t alignment, Speedups speedups,
                                   const PlanOptions& options,
                                   LayoutSearch& search) {
  MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task, TaskFor(given, alignment));
  const int64_t as_given_bytes = LivePeak(task.problem);
  const int64_t held_input_bytes =
      PeakWithInputsHeld(given, task) - as_given_bytes;
  if (!options.as_given && options.algorithm != Algorithm::kNone) {
    task = {};
    const ParkedNodes parked(given);
    const auto copy = [&] {
      Graph graph = given;
      parked.Restore(graph);
      return graph;
    };
    llvm::Expected<Scheduled> best =
        Rewrite(Shrinker(copy(), alignment, speedups), copy, variants,
                as_given_bytes, alignment, options, search);
    parked.Restore(given);
    if (best) best->layout.held_input_bytes = held_input_bytes;
    return best;
  }
  task.stored.workspace_bytes = WorkspaceBytes(given, options);
  MEMPLAN_ASSIGN_OR_RETURN(ArenaLayout layout,
                           search.Place(std::move(task), Effort::kFull));
  layout.held_input_bytes = held_input_bytes;
  return Scheduled{given, std::move(layout)};
}

}  // namespace memplan
