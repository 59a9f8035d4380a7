// Which transforms a graph gets, and in what order.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "planner/ir/graph.h"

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
};

class Shrinker {
 public:
  // Takes a normalised graph whose sizes do not overflow.
  Shrinker(Graph given, int64_t alignment);

  // Starts from a graph with the same results, which holds fewer values by
  // computing them again. That counts as a rewrite of the given one.
  Shrinker From(Graph checkpointed) const;

  double given_flops() const { return given_flops_; }

  // With the model's own arithmetic.
  const Draft& by_default() const { return default_; }

  // The cheapest rewrites that bring the live peak down to `bytes`; if none do,
  // those that come closest.
  Draft Within(int64_t bytes) const;

  // Within 5% more arithmetic, or 35% if it computes gradients.
  Draft Smallest() const;
  double smallest_flops() const;

  // The graph is then numbered, runs in place and is ready to be placed.
  Draft Finish(Draft draft) const;

 private:
  void Begin(Draft draft);

  int64_t alignment_;
  double given_flops_;
  Draft default_;
};

}  // namespace memplan
