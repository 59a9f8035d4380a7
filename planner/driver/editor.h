// Applies transforms to a graph, and keeps the record of what each saved.
#pragma once

#include <memory>
#include <vector>

#include "planner/transform/tile/tile.h"
#include "schema/targets.h"

namespace memplan {

// A graph on its way to a smaller peak.
struct Draft {
  // Its versions are not numbered, and it does not yet run in place.
  Graph graph;
  // As it will be in place.
  int64_t peak_bytes = 0;
  double flops = 0;
  // At most one of each kind.
  std::vector<fb::RewriteT> rewrites;
  // If reordering was the last change: the graph with the versions from before
  // it, by which the verifier can check the new order.
  std::shared_ptr<const Graph> numbered;
  // Nothing that could be fused is left.
  bool fused = false;
  // Concatenations may be made in place.
  bool joins_parts = true;
};

// Adds to the draft's rewrite of that kind, which has left those figures.
void Credit(Draft& draft, fb::RewriteKind kind,
            const std::vector<OriginId>& sites, int64_t peak_bytes,
            double flops);

// Works towards one goal. A rewrite that answers says whether it changed the
// graph.
class Editor {
 public:
  Editor(Draft draft, Goal goal) : draft_(std::move(draft)), goal_(goal) {}

  const Draft& draft() const { return draft_; }
  Draft Release() && { return std::move(draft_); }
  bool done() const { return draft_.peak_bytes <= goal_.bytes; }

  void Simplify();
  void SplitValues();

  bool FuseOnly();
  void Fuse();
  void MakeIntegers();
  bool RemovePads();
  void Fold();
  void FoldOffsets();

  // A new order could update a parameter early, which takes a budget.
  void FuseByDefault();

  void ChooseLayouts();
  void AddStripes();
  void AddEpilogues(const Speedups& speedups);

  // `slack_bytes` are left for tiling to save.
  bool Repeat(int64_t slack_bytes, double most_flops);

  bool Slice(Grain grain);
  bool StreamRows(const StepCosts& costs, double most_delay);

 private:
  void Schedule();

  // Takes it unless it changes nothing or raises the peak.
  bool Offer(fb::RewriteKind kind, Rewritten rewritten);
  bool Take(fb::RewriteKind kind, Rewritten rewritten);

  Draft draft_;
  Goal goal_;
};

}  // namespace memplan
