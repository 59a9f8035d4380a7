// The kinds of rewrite that a plan records.
#pragma once

#include <string_view>

#include "schema/plan_generated.h"
#include "schema/table.h"

namespace memplan {

// How a plan marks, for the verifier, the index of a loop over rows, and the
// origin of a copy after which the rows are no longer needed where they were.
inline constexpr std::string_view kRowLoopName = "rows";
inline constexpr std::string_view kRowMoveName = "memplan.move_rows";

struct RewriteTraits {
  fb::RewriteKind kind;
  // Its name in JSON, and in reports.
  const char* key;
  const char* label;
  // A budget brings it on, where the target has not. The others cost nothing.
  bool needs_budget;
  // What a runtime must know to open a plan that records it.
  fb::Features feature = fb::Features::NONE;
};

constexpr RewriteTraits TraitsOf(fb::RewriteKind kind) {
  using enum fb::RewriteKind;
  constexpr fb::Features kSpeed = fb::Features::kSpeedRewrites;
  constexpr RewriteTraits kRows[] = {
      {kDeadCode, "dead_code", "dead code removed", false},
      {kCopyElision, "copy_elision", "copies removed", false},
      {kConcatElision, "concat_elision", "concats in place", false},
      {kInPlace, "in_place", "steps in place", false},
      {kReordering, "reordering", "steps reordered", false},
      {kAttentionFusion, "attention_fusion", "attention fused", true},
      {kNormFusion, "norm_fusion", "norms fused", true},
      {kChainFusion, "chain_fusion", "elementwise fused", true},
      {kTiling, "tiling", "chains tiled", true},
      {kRecomputation, "recomputation", "values recomputed", true},
      {kEarlyUpdate, "early_update", "updates made early", true,
       fb::Features::kEarlyUpdates},
      {kPadFolding, "pad_folding", "pads folded", false, kSpeed},
      {kConstantFolding, "constant_folding", "constants folded", false, kSpeed},
      {kScaleFolding, "scale_folding", "scales folded", false, kSpeed},
      {kChannelsLast, "channels_last", "channels put last", false, kSpeed},
      {kEpilogueFusion, "epilogue_fusion", "epilogues fused", false, kSpeed},
      {kStriping, "striping", "chains striped", false, kSpeed},
      {kWeightPacking, "weight_packing", "weights packed", false, kSpeed},
      {kWinograd, "winograd", "Winograd allowed", false, kSpeed},
      {kIntegerFusion, "integer_fusion", "integer operators made", false,
       fb::Features::kQuantization},
      {kStreaming, "streaming", "images streamed", true,
       fb::Features::kStreaming}};
  static_assert(CoversInOrder(kRows, &RewriteTraits::kind));
  return kRows[static_cast<size_t>(kind)];
}

}  // namespace memplan
