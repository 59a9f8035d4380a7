// Runs convolutions, pools and the steps around them a few rows at a time, so
// that only a few rows of the images between them exist at once. No row is
// computed twice. Both rewrites run before NumberVersions.
#pragma once

#include "planner/transform/rewrite.h"
#include "schema/targets.h"

namespace memplan {

// Takes the stretches that reach the goal in the least added time; if none do,
// those that come closest. They add at most `most_delay` of the graph's time.
// Its sites are all the nodes that it cuts, each with an origin to itself.
Rewritten Stream(const Graph& graph, const Goal& goal, const StepCosts& costs,
                 double most_delay);

struct StripeSizes {
  // A smaller image between two convolutions stays in the cache as it is.
  int64_t least_image_bytes = 768 << 10;
  // Of all the stripes that a chain holds at once.
  int64_t buffer_bytes = 768 << 10;
  // With fewer in a stripe, a product waits for its weights.
  int64_t least_pixels = 192;
};

// For speed: runs chains of convolutions that hold a grouped one a few rows, or
// a few samples, at a time, so that their images stay in the cache.
Rewritten Stripe(Graph graph, int64_t alignment, const StripeSizes& sizes = {});

}  // namespace memplan
