#include "planner/driver/editor.h"

#include <algorithm>
#include <utility>

#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/fuse/fuse.h"
#include "planner/transform/recompute/recompute.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/simplify/simplify.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/stream/stream.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"

namespace memplan {

void Credit(Draft& draft, fb::RewriteKind kind,
            const std::vector<OriginId>& sites, int64_t peak_bytes,
            double flops) {
  auto rewrite = std::ranges::find(draft.rewrites, kind, &fb::RewriteT::kind);
  if (rewrite == draft.rewrites.end()) {
    rewrite = draft.rewrites.insert(rewrite, {.kind = kind});
  }
  for (const OriginId site : sites) rewrite->sites.push_back(Index(site));
  rewrite->saved_bytes +=
      std::exchange(draft.peak_bytes, peak_bytes) - peak_bytes;
  rewrite->added_flops += flops - std::exchange(draft.flops, flops);
}

void Editor::Simplify() {
  Offer(fb::RewriteKind::kDeadCode, RemoveDeadCode(draft_.graph));
  Offer(fb::RewriteKind::kCopyElision,
        ElideCopies(draft_.graph, goal_.alignment));
  if (draft_.joins_parts)
    Offer(fb::RewriteKind::kConcatElision,
          ElideConcats(draft_.graph, goal_.alignment));
  Schedule();
}

void Editor::SplitValues() {
  Graph split = SplitOverwrites(draft_.graph);
  if (split.storages.size() == draft_.graph.storages.size()) return;
  // The steps that run in place are counted at the end.
  Take(fb::RewriteKind::kInPlace, {std::move(split)});
}

bool Editor::FuseOnly() {
  bool changed = false;
  for (const auto& [kind, fuse] :
       {std::pair(fb::RewriteKind::kAttentionFusion, &FuseAttention),
        std::pair(fb::RewriteKind::kNormFusion, &FuseNorms),
        std::pair(fb::RewriteKind::kChainFusion, &FuseChains)}) {
    if (!done()) changed |= Offer(kind, fuse(draft_.graph, goal_));
  }
  return changed;
}

void Editor::Fuse() {
  if (FuseOnly()) Simplify();
}

void Editor::MakeIntegers() {
  if (!HasQuantizedValues(draft_.graph)) return;
  Rewritten fused = FuseIntegers(RemoveDeadCode(draft_.graph).graph);
  if (fused.sites.empty()) return;
  Graph needed = RemoveDeadCode(std::move(fused.graph)).graph;
  fused.graph = ElideCopies(std::move(needed), goal_.alignment).graph;
  Take(fb::RewriteKind::kIntegerFusion, std::move(fused));
}

bool Editor::RemovePads() {
  return Offer(fb::RewriteKind::kPadFolding, FoldPads(draft_.graph));
}

void Editor::Fold() {
  Offer(fb::RewriteKind::kConstantFolding, FoldConstants(draft_.graph));
  Offer(fb::RewriteKind::kScaleFolding, FoldScales(draft_.graph));
}

void Editor::FoldOffsets() {
  Offer(fb::RewriteKind::kWeightPacking, FoldInputOffsets(draft_.graph));
}

void Editor::FuseByDefault() {
  SplitValues();
  if (FuseOnly() && !draft_.graph.training) Simplify();
  draft_.fused = true;
}

void Editor::ChooseLayouts() {
  if (Offer(fb::RewriteKind::kChannelsLast,
            PutChannelsLast(draft_.graph, goal_.alignment))) {
    Simplify();
  }
}

void Editor::AddStripes() {
  Offer(fb::RewriteKind::kStriping, Stripe(draft_.graph, goal_.alignment));
}

void Editor::AddEpilogues(const Speedups& speedups) {
  if (!speedups.fusion || draft_.graph.training) return;
  Offer(fb::RewriteKind::kEpilogueFusion,
        FuseEpilogues(draft_.graph, goal_.alignment,
                      /*only_bias=*/!speedups.epilogues));
}

bool Editor::Repeat(int64_t slack_bytes, double most_flops) {
  const Goal goal{goal_.bytes + slack_bytes, goal_.alignment};
  if (!Offer(fb::RewriteKind::kRecomputation,
             Recompute(draft_.graph, goal, most_flops - draft_.flops))) {
    return false;
  }
  // A value may have had no reader before it was dropped.
  Offer(fb::RewriteKind::kDeadCode, RemoveDeadCode(draft_.graph));
  return true;
}

bool Editor::Slice(Grain grain) {
  return !done() &&
         Offer(fb::RewriteKind::kTiling, Tile(draft_.graph, goal_, grain));
}

bool Editor::StreamRows(const StepCosts& costs, double most_delay) {
  return !done() && Offer(fb::RewriteKind::kStreaming,
                          Stream(draft_.graph, goal_, costs, most_delay));
}

void Editor::Schedule() {
  auto [graph, sites] = Reorder(NumberVersions(draft_.graph), goal_.alignment);
  if (sites.empty()) return;
  if (Offer(fb::RewriteKind::kReordering,
            {ForgetVersions(graph), std::move(sites)})) {
    draft_.numbered = std::make_shared<const Graph>(std::move(graph));
  }
}

bool Editor::Offer(fb::RewriteKind kind, Rewritten rewritten) {
  return !rewritten.sites.empty() && Take(kind, std::move(rewritten));
}

bool Editor::Take(fb::RewriteKind kind, Rewritten rewritten) {
  const int64_t peak_bytes = PeakBytes(rewritten.graph, goal_.alignment);
  // A later transform may gain from it, unless it is the last.
  if (peak_bytes > draft_.peak_bytes ||
      (peak_bytes == draft_.peak_bytes &&
       (kind == fb::RewriteKind::kTiling ||
        kind == fb::RewriteKind::kStreaming))) {
    return false;
  }
  Credit(draft_, kind, rewritten.sites, peak_bytes,
         CountFlops(rewritten.graph));
  draft_.graph = DropUnusedStorages(std::move(rewritten.graph));
  draft_.numbered.reset();
  return true;
}

}  // namespace memplan
