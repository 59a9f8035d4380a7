// Which transforms a graph gets, and in what order.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "planner/driver/tighten.h"
#include "schema/targets.h"

namespace memplan {

class Shrinker {
 public:
  // Takes a normalised graph whose sizes do not overflow.
  Shrinker(Graph given, int64_t alignment, Speedups speedups);

  // Without the rewrites for speed that change what is live, or the workspace.
  // They never raise the peak, but may leave less to tile or place less well.
  // Requires hastens().
  Shrinker Plain() const;
  bool hastens() const { return plain_ != nullptr; }

  // Without the speed that takes a larger workspace.
  Shrinker SparingWorkspace() const;

  // Starts from a graph with the same results, which holds fewer values by
  // computing them again. That counts as a rewrite of the given one.
  Shrinker From(Graph checkpointed) const;

  double given_flops() const { return given_flops_; }

  // With the model's own arithmetic.
  const Draft& by_default() const { return default_.draft; }

  // The cheapest rewrites that bring the live peak down to `bytes`; if none do,
  // those that come closest.
  Draft Within(int64_t bytes) const;

  // Within 5% more arithmetic, or 35% if it computes gradients.
  Draft Smallest() const;
  double smallest_flops() const;

  // What Finish would leave of it.
  int64_t FinishedPeak(const Draft& draft) const;

  // The graph is then numbered, runs in place and is ready to be placed.
  Draft Finish(Draft draft) const;

 private:
  void Begin(Draft draft);
  // With the default rewrites, and before those for speed if there are any.
  std::pair<Draft, std::optional<Draft>> Prepare(Draft draft) const;
  // The rewrites for speed that no rewrite for memory can follow.
  Draft Hasten(Draft draft) const;

  int64_t alignment_;
  Speedups speedups_;
  double given_flops_;
  Start default_;
  // It has lost a layout that its kernels need, so `min` does not cut it.
  bool is_slow_ = false;
  // Before the rewrites for speed, if there are any.
  std::shared_ptr<const Start> plain_;
};

}  // namespace memplan
