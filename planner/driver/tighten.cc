#include "planner/driver/tighten.h"

#include <cmath>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/step_times.h"
#include "planner/ops/ops.h"

namespace memplan {
namespace {

// The most time that cutting images may add before the last resort, as a share
// of the model's own. Streaming aims lower, to leave some for tiling.
constexpr double kMostImageDelay = 0.1;
constexpr double kStreamingShare = 0.08;
// A model within both, or with integer convolutions, is taken to be made for
// microcontrollers.
constexpr double kEdgeFlops = 1e9;
constexpr int64_t kEdgeWeightBytes = 2 << 20;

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

// Of the ways to cut a graph's work into loops, keeps the quickest that meets
// the goal, or else the smallest.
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
  bool done() const { return best_.peak_bytes <= goal_.bytes; }

  // Loops hide their nodes from other loops, so tiling and streaming are tried
  // in both orders. Rows can still stream within a loop over samples.
  void Cut(Editor editor, Grain grain) {
    grain_ = grain;
    if (!costs_) {
      editor.Slice(grain);
      return Offer(editor);
    }
    Offer(editor);
    if (editor.done()) return;
    editor.AddEpilogues(speedups_);
    if (!uncut_) uncut_ = TimeOf(editor.draft().graph, *costs_);
    if (editor.done()) return Offer(editor);
    const double delay = grain == Grain::kAny ? INFINITY : kStreamingShare;
    if (Editor tiled = editor; tiled.Slice(grain)) {
      Offer(tiled);
      if (tiled.StreamRows(*costs_, delay)) Offer(tiled);
    }
    if (!editor.StreamRows(*costs_, delay)) return;
    Offer(editor);
    if (editor.Slice(grain)) Offer(editor);
  }

 private:
  void Offer(const Editor& editor) {
    const Draft& draft = editor.draft();
    const GraphTime time = costs_ ? TimeOf(draft.graph, *costs_) : GraphTime{};
    const bool is_too_slow =
        uncut_ && grain_ == Grain::kEfficient &&
        time.images > uncut_->images + kMostImageDelay * uncut_->all;
    const bool is_better = done() ? editor.done() && time.all < best_time_
                                  : draft.peak_bytes < best_.peak_bytes;
    if (!is_better || is_too_slow || draft.flops > most_flops_) return;
    best_ = draft;
    best_time_ = time.all;
  }

  Draft best_;
  double best_time_ = 0;
  Goal goal_;
  double most_flops_;
  Speedups speedups_;
  std::optional<StepCosts> costs_;
  Grain grain_ = Grain::kEfficient;
  // Of the first graph that it was given.
  std::optional<GraphTime> uncut_;
};

}  // namespace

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
    cutter.Cut(editor, grain);
    if (start.unjoined && !editor.done())
      cutter.Cut(fuse(*start.unjoined), grain);
    return cutter.done();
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
    cutter.Cut(repeated, Grain::kEfficient);
    if (cutter.done()) return best;
  }
  if (finest == Grain::kAny) reaches_goal(repeated, finest);
  return best;
}

}  // namespace memplan
