#include "planner/driver/shrink.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/step_times.h"
#include "planner/ops/ops.h"
#include "planner/transform/differentiate/checkpoints.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/recompute/recompute.h"
#include "planner/transform/rewrite.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/simplify/simplify.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/stream/stream.h"
#include "planner/transform/tile/tile.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"

namespace memplan {
namespace {

using Kind = fb::RewriteKind;

// The most arithmetic that may be added, as a share of the model's own.
constexpr double kSmallestShare = 0.05;
constexpr double kSmallestTrainingShare = 0.35;
constexpr double kBudgetShare = 1;
// The most time that cutting images may add, likewise, before the last resort.
// Streaming aims lower, to leave some for tiling.
constexpr double kMostImageDelay = 0.1;
constexpr double kStreamingShare = 0.08;
// A model within both, or with integer convolutions, is taken to be made for
// microcontrollers.
constexpr double kEdgeFlops = 1e9;
constexpr int64_t kEdgeWeightBytes = 2 << 20;

void Credit(Draft& draft, Kind kind, const std::vector<OriginId>& sites,
            int64_t peak_bytes, double flops) {
  auto rewrite = std::ranges::find(draft.rewrites, kind, &fb::RewriteT::kind);
  if (rewrite == draft.rewrites.end()) {
    rewrite = draft.rewrites.insert(rewrite, {.kind = kind});
  }
  for (const OriginId site : sites) rewrite->sites.push_back(Index(site));
  rewrite->saved_bytes +=
      std::exchange(draft.peak_bytes, peak_bytes) - peak_bytes;
  rewrite->added_flops += flops - std::exchange(draft.flops, flops);
}

// Applies transforms towards one goal.
class Editor {
 public:
  Editor(Draft draft, Goal goal) : draft_(std::move(draft)), goal_(goal) {}

  const Draft& draft() const { return draft_; }
  Draft Release() && { return std::move(draft_); }
  bool done() const { return draft_.peak_bytes <= goal_.bytes; }

  void Simplify() {
    Offer(Kind::kDeadCode, RemoveDeadCode(draft_.graph));
    Offer(Kind::kCopyElision, ElideCopies(draft_.graph, goal_.alignment));
    if (draft_.joins_parts)
      Offer(Kind::kConcatElision, ElideConcats(draft_.graph, goal_.alignment));
    Schedule();
  }

  void SplitValues() {
    Graph split = SplitOverwrites(draft_.graph);
    if (split.storages.size() == draft_.graph.storages.size()) return;
    // The steps that run in place are counted at the end.
    Take(Kind::kInPlace, {std::move(split)});
  }

  // False if nothing changed.
  bool FuseOnly() {
    bool changed = false;
    for (const auto& [kind, fuse] :
         {std::pair(Kind::kAttentionFusion, &FuseAttention),
          std::pair(Kind::kNormFusion, &FuseNorms),
          std::pair(Kind::kChainFusion, &FuseChains)}) {
      if (!done()) changed |= Offer(kind, fuse(draft_.graph, goal_));
    }
    return changed;
  }

  void Fuse() {
    if (FuseOnly()) Simplify();
  }

  void MakeIntegers() {
    if (!HasQuantizedValues(draft_.graph)) return;
    Rewritten fused = FuseIntegers(RemoveDeadCode(draft_.graph).graph);
    if (fused.sites.empty()) return;
    Graph needed = RemoveDeadCode(std::move(fused.graph)).graph;
    fused.graph = ElideCopies(std::move(needed), goal_.alignment).graph;
    Take(Kind::kIntegerFusion, std::move(fused));
  }

  // False if there are none.
  bool RemovePads() { return Offer(Kind::kPadFolding, FoldPads(draft_.graph)); }

  void Fold() {
    Offer(Kind::kConstantFolding, FoldConstants(draft_.graph));
    Offer(Kind::kScaleFolding, FoldScales(draft_.graph));
  }

  void FoldOffsets() {
    Offer(Kind::kWeightPacking, FoldInputOffsets(draft_.graph));
  }

  // A new order could update a parameter early, which takes a budget.
  void FuseByDefault() {
    SplitValues();
    if (FuseOnly() && !draft_.graph.training) Simplify();
    draft_.fused = true;
  }

  bool ConvolvesIntegers() const {
    return std::ranges::any_of(
        draft_.graph.entry_points, [](const EntryPoint& entry) {
          return std::ranges::count(entry.nodes, Op::kIntegerConv, &Node::op) >
                 0;
        });
  }

  void ChooseLayouts() {
    if (Offer(Kind::kChannelsLast,
              PutChannelsLast(draft_.graph, goal_.alignment))) {
      Simplify();
    }
  }

  void AddStripes() {
    Offer(Kind::kStriping, Stripe(draft_.graph, goal_.alignment));
  }

  void AddEpilogues(const Speedups& speedups) {
    if (!speedups.fusion || draft_.graph.training) return;
    Offer(Kind::kEpilogueFusion,
          FuseEpilogues(draft_.graph, goal_.alignment,
                        /*only_bias=*/!speedups.epilogues));
  }

  // `slack_bytes` are left for tiling to save.
  bool Repeat(int64_t slack_bytes, double most_flops) {
    const Goal goal{goal_.bytes + slack_bytes, goal_.alignment};
    if (!Offer(Kind::kRecomputation,
               Recompute(draft_.graph, goal, most_flops - draft_.flops))) {
      return false;
    }
    // A value may have had no reader before it was dropped.
    Offer(Kind::kDeadCode, RemoveDeadCode(draft_.graph));
    return true;
  }

  // These two are false if nothing changed.
  bool Slice(Grain grain) {
    return !done() && Offer(Kind::kTiling, Tile(draft_.graph, goal_, grain));
  }

  bool StreamRows(Grain grain, const StepCosts& costs) {
    return !done() &&
           Offer(Kind::kStreaming,
                 Stream(draft_.graph, goal_, costs,
                        grain == Grain::kAny ? INFINITY : kStreamingShare));
  }

 private:
  void Schedule() {
    auto [graph, sites] =
        Reorder(NumberVersions(draft_.graph), goal_.alignment);
    if (sites.empty()) return;
    if (Offer(Kind::kReordering, {ForgetVersions(graph), std::move(sites)})) {
      draft_.numbered = std::make_shared<const Graph>(std::move(graph));
    }
  }

  // Takes it unless it changes nothing or raises the peak.
  bool Offer(Kind kind, Rewritten rewritten) {
    return !rewritten.sites.empty() && Take(kind, std::move(rewritten));
  }

  bool Take(Kind kind, Rewritten rewritten) {
    const int64_t peak_bytes = PeakBytes(rewritten.graph, goal_.alignment);
    // A later transform may gain from it, unless it is the last.
    if (peak_bytes > draft_.peak_bytes ||
        (peak_bytes == draft_.peak_bytes &&
         (kind == Kind::kTiling || kind == Kind::kStreaming))) {
      return false;
    }
    Credit(draft_, kind, rewritten.sites, peak_bytes,
           CountFlops(rewritten.graph));
    draft_.graph = DropUnusedStorages(std::move(rewritten.graph));
    draft_.numbered.reset();
    return true;
  }

  Draft draft_;
  Goal goal_;
};

// Nothing if the graph has no window to stream.
std::optional<StepCosts> StreamingCosts(const Draft& draft,
                                        const Speedups& speedups) {
  const Graph& graph = draft.graph;
  int64_t weight_bytes = 0;
  for (const Storage& storage : graph.storages) {
    if (storage.space == Space::kWeight) weight_bytes += storage.size_bytes();
  }
  const bool is_small =
      weight_bytes <= kEdgeWeightBytes && draft.flops <= kEdgeFlops;
  std::optional<StepCosts> costs;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const Node& node : entry.nodes) {
      if (RulesOf(node.op).window_rows == nullptr) continue;
      if (node.op == Op::kIntegerConv || is_small) return speedups.edge_costs;
      costs = speedups.costs;
    }
  }
  return costs;
}

struct GraphTime {
  double all = 0;
  // Of convolutions, pools and copies, which is what cutting images changes.
  double images = 0;
};

GraphTime TimeOf(const Graph& graph, const StepCosts& costs) {
  GraphTime total;
  for (const EntryPoint& entry : graph.entry_points) {
    for (const auto& [node, step] :
         llvm::zip(entry.nodes, TimeSteps(graph, entry, costs))) {
      total.all += step.runs * step.time;
      if (RulesOf(node.op).window_rows != nullptr || node.op == Op::kCopy) {
        total.images += step.runs * step.time;
      }
    }
  }
  return total;
}

// Keeps the smallest of the ways to cut a graph's work into loops.
class Cutter {
 public:
  Cutter(const Draft& start, Goal goal, double most_flops,
         const Speedups& speedups)
      : best_(start),
        goal_(goal),
        most_flops_(most_flops),
        speedups_(speedups),
        costs_(StreamingCosts(start, speedups)) {}

  const Draft& best() const { return best_; }

  // Loops hide their nodes from other loops, so tiling and streaming are tried
  // in both orders. Rows can still stream within a loop over samples.
  bool ReachesGoal(Editor editor, Grain grain) {
    grain_ = grain;
    if (!costs_) {
      editor.Slice(grain);
      return Offer(editor);
    }
    if (Offer(editor)) return true;
    editor.AddEpilogues(speedups_);
    if (!most_image_time_) {
      const GraphTime uncut = TimeOf(editor.draft().graph, *costs_);
      most_image_time_ = uncut.images + kMostImageDelay * uncut.all;
    }
    Editor tiled = editor;
    const bool has_tiles = tiled.Slice(grain);
    if (has_tiles && Offer(tiled)) return true;
    if (editor.StreamRows(grain, *costs_) &&
        (Offer(editor) || (editor.Slice(grain) && Offer(editor)))) {
      return true;
    }
    return has_tiles && tiled.StreamRows(grain, *costs_) && Offer(tiled);
  }

 private:
  bool Offer(const Editor& editor) {
    const Draft& draft = editor.draft();
    if (draft.peak_bytes < best_.peak_bytes && draft.flops <= most_flops_ &&
        (!most_image_time_ || grain_ == Grain::kAny ||
         TimeOf(draft.graph, costs_.value()).images <= most_image_time_)) {
      best_ = draft;
    }
    return best_.peak_bytes <= goal_.bytes;
  }

  Draft best_;
  Goal goal_;
  double most_flops_;
  Speedups speedups_;
  std::optional<StepCosts> costs_;
  Grain grain_ = Grain::kEfficient;
  // From the first graph that it is given.
  std::optional<double> most_image_time_;
};

// Cheapest first: fusion is free, tiling costs a little time, and recomputation
// costs arithmetic. That must still come before the loops, which would hide
// values from it. Slices that slow the kernels down are the last resort.
Draft Tighten(const Start& start, Goal goal, double most_flops, Grain finest,
              const Speedups& speedups) {
  const auto fuse = [&](const Draft& draft) {
    Editor editor(draft, goal);
    if (!draft.fused) {
      editor.SplitValues();
      editor.Fuse();
    } else if (draft.graph.training) {
      editor.Simplify();
    }
    return editor;
  };
  const Editor fused = fuse(start.draft);
  Cutter cutter(start.draft, goal, most_flops, speedups);
  const Draft& best = cutter.best();
  const auto reaches_goal = [&](const Editor& editor, Grain grain) {
    return cutter.ReachesGoal(editor, grain) ||
           (start.unjoined && cutter.ReachesGoal(fuse(*start.unjoined), grain));
  };
  if (reaches_goal(fused, Grain::kEfficient)) return best;

  std::vector<int64_t> slacks = {0};
  if (goal.bytes > 0 && best.peak_bytes < fused.draft().peak_bytes) {
    slacks.insert(slacks.begin(), fused.draft().peak_bytes - best.peak_bytes);
  }
  Editor repeated = fused;
  for (const int64_t slack_bytes : slacks) {
    repeated = fused;
    if (!repeated.Repeat(slack_bytes, most_flops)) continue;
    repeated.Fuse();
    if (cutter.ReachesGoal(repeated, Grain::kEfficient)) return best;
  }
  if (finest == Grain::kAny) reaches_goal(repeated, finest);
  return best;
}

}  // namespace

Shrinker::Shrinker(Graph given, int64_t alignment, Speedups speedups)
    : alignment_(alignment),
      speedups_(speedups),
      given_flops_(CountFlops(given)) {
  Draft draft{ForgetVersions(std::move(given))};
  draft.peak_bytes = PeakBytes(draft.graph, alignment, /*in_place=*/false);
  draft.flops = given_flops_;
  // It runs last, but every other transform counts on it.
  Credit(draft, Kind::kInPlace, {}, PeakBytes(draft.graph, alignment),
         given_flops_);
  Begin(std::move(draft));
}

std::pair<Draft, std::optional<Draft>> Shrinker::Prepare(Draft draft) const {
  Editor editor(std::move(draft), {0, alignment_});
  if (speedups_.integers) editor.MakeIntegers();
  // A pad must go before its copy is elided.
  std::optional<Editor> unpadded;
  if (speedups_.folding && !unpadded.emplace(editor).RemovePads())
    unpadded.reset();
  editor.Simplify();
  std::optional<Draft> plain;
  if (speedups_.fusion) plain = editor.draft();
  if (unpadded) {
    editor = *std::move(unpadded);
    editor.Simplify();
  }
  if (speedups_.folding) editor.Fold();
  if (speedups_.folding && speedups_.packing) editor.FoldOffsets();
  if (speedups_.fusion) editor.FuseByDefault();
  if (speedups_.channels_last ||
      (speedups_.integer_layouts && editor.ConvolvesIntegers()))
    editor.ChooseLayouts();
  return {std::move(editor).Release(), std::move(plain)};
}

void Shrinker::Begin(Draft draft) {
  std::optional<Draft> unjoined;
  if (!draft.graph.training && StreamingCosts(draft, speedups_))
    unjoined = draft;
  auto [hastened, plain] = Prepare(std::move(draft));
  default_ = {std::move(hastened)};
  Start without_speed{plain ? *std::move(plain) : Draft{}};
  if (unjoined &&
      std::ranges::count(default_.draft.rewrites, Kind::kConcatElision,
                         &fb::RewriteT::kind) > 0) {
    unjoined->joins_parts = false;
    std::tie(default_.unjoined, without_speed.unjoined) =
        Prepare(*std::move(unjoined));
  }
  if (speedups_.fusion)
    plain_ = std::make_shared<const Start>(std::move(without_speed));
}

Shrinker Shrinker::SparingWorkspace() const {
  Shrinker spared = *this;
  spared.speedups_.winograd = false;
  return spared;
}

Shrinker Shrinker::Plain() const {
  Shrinker plain = *this;
  plain.speedups_ = {.packing = speedups_.packing,
                     .integer_layouts = speedups_.integer_layouts,
                     .costs = speedups_.costs,
                     .edge_costs = speedups_.edge_costs};
  plain.default_ = *std::exchange(plain.plain_, nullptr);
  return plain;
}

Shrinker Shrinker::From(Graph checkpointed) const {
  checkpointed.fingerprint = default_.draft.graph.fingerprint;
  Draft draft{ForgetVersions(std::move(checkpointed)),
              default_.draft.peak_bytes,
              default_.draft.flops,
              {default_.draft.rewrites.front()}};
  // The other rewrites are made anew.
  for (const fb::RewriteT& rewrite :
       llvm::drop_begin(default_.draft.rewrites)) {
    draft.peak_bytes += rewrite.saved_bytes;
    draft.flops -= rewrite.added_flops;
  }
  Credit(draft, Kind::kRecomputation, RepeatedSites(draft.graph),
         PeakBytes(draft.graph, alignment_), CountFlops(draft.graph));
  Shrinker from = *this;
  from.Begin(std::move(draft));
  return from;
}

Draft Shrinker::Within(int64_t bytes) const {
  if (default_.draft.peak_bytes <= bytes) return default_.draft;
  Draft found =
      Tighten(default_, {bytes, alignment_}, (1 + kBudgetShare) * given_flops_,
              Grain::kAny, speedups_);
  if (found.peak_bytes <= bytes) return found;
  // So that a budget is never missed which `min` would meet.
  Draft smallest = Smallest();
  return smallest.peak_bytes <= found.peak_bytes ? smallest : found;
}

Draft Shrinker::Smallest() const {
  return Tighten(default_, {0, alignment_}, smallest_flops(), Grain::kEfficient,
                 speedups_);
}

double Shrinker::smallest_flops() const {
  const double share =
      default_.draft.graph.training ? kSmallestTrainingShare : kSmallestShare;
  return (1 + share) * given_flops_;
}

Draft Shrinker::Hasten(Draft draft) const {
  if (!speedups_.fusion || draft.graph.training) return draft;
  Editor editor(std::move(draft), {0, alignment_});
  editor.AddEpilogues(speedups_);
  if (speedups_.stripes) editor.AddStripes();
  return std::move(editor).Release();
}

int64_t Shrinker::FinishedPeak(const Draft& draft) const {
  return speedups_.fusion ? Hasten(draft).peak_bytes : draft.peak_bytes;
}

Draft Shrinker::Finish(Draft draft) const {
  draft = Hasten(std::move(draft));
  // The numbered graph is copied, so make room for that first.
  if (draft.numbered) draft.graph = {};
  Rewritten merged =
      RunInPlace(draft.numbered ? *draft.numbered
                                : NumberVersions(std::move(draft.graph)));
  draft.numbered.reset();
  draft.graph = DropUnusedStorages(std::move(merged.graph));
  Credit(draft, Kind::kInPlace, merged.sites,
         PeakBytes(draft.graph, alignment_, /*in_place=*/false), draft.flops);
  // Another rewrite has removed the steps that were to run in place.
  if (merged.sites.empty()) {
    if (draft.rewrites.size() > 1) {
      draft.rewrites[1].saved_bytes += draft.rewrites[0].saved_bytes;
    }
    draft.rewrites.erase(draft.rewrites.begin());
  }
  const auto apply = [&](Kind kind, Rewritten rewritten) {
    draft.graph = std::move(rewritten.graph);
    if (rewritten.sites.empty()) return;
    Credit(draft, kind, rewritten.sites, draft.peak_bytes, draft.flops);
  };
  if (speedups_.packing || speedups_.integer_layouts)
    apply(Kind::kWeightPacking,
          PackWeights(std::move(draft.graph), !speedups_.packing));
  if (speedups_.winograd)
    apply(Kind::kWinograd, AllowWinograd(std::move(draft.graph)));
  return draft;
}

}  // namespace memplan
