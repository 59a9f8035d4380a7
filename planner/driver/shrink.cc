#include "planner/driver/shrink.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/differentiate/checkpoints.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/speed/speed.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"

namespace memplan {
namespace {

using Kind = fb::RewriteKind;

// The most arithmetic that may be added, as a share of the model's own.
constexpr double kSmallestShare = 0.05;
constexpr double kSmallestTrainingShare = 0.35;
constexpr double kBudgetShare = 1;

bool Has(const Draft& draft, Kind kind) {
  return std::ranges::count(draft.rewrites, kind, &fb::RewriteT::kind) > 0;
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
  if (speedups_.channels_last) editor.ChooseLayouts();
  return {std::move(editor).Release(), std::move(plain)};
}

void Shrinker::Begin(Draft draft) {
  std::optional<Draft> unjoined;
  if (!draft.graph.training && StreamingCosts(draft, speedups_))
    unjoined = draft;
  auto [hastened, plain] = Prepare(std::move(draft));
  default_ = {std::move(hastened)};
  Start without_speed{plain ? *std::move(plain) : Draft{}};
  if (unjoined && Has(default_.draft, Kind::kConcatElision)) {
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
                     .integer_packing = speedups_.integer_packing,
                     .costs = speedups_.costs,
                     .edge_costs = speedups_.edge_costs};
  const std::optional<StepCosts> costs =
      StreamingCosts(default_.draft, speedups_);
  plain.is_slow_ =
      costs && costs->lanes > 1 && Has(default_.draft, Kind::kChannelsLast);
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
  if (is_slow_) return default_.draft;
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
  if (speedups_.packing || speedups_.integer_packing)
    apply(Kind::kWeightPacking,
          PackWeights(std::move(draft.graph), !speedups_.packing));
  if (speedups_.winograd)
    apply(Kind::kWinograd, AllowWinograd(std::move(draft.graph)));
  return draft;
}

}  // namespace memplan
