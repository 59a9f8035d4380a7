// Seeded graphs for property tests. The same seed gives the same graph.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/ir/graph.h"
#include "runtime/session/array.h"

namespace memplan {

struct RandomGraph {
  Graph graph;
  std::vector<Array> inputs;
};

// Views, mutations, functional updates of state and, for odd seeds, nested
// loops and branches. All values are small whole numbers in f32.
RandomGraph MakeRandomGraph(uint32_t seed);

// The same, woven with pieces of models that the transforms look for, and with
// near misses of them. Outputs are f32 and never NaN, and a change in rounding
// changes them only a little. The state shows in the outputs.
RandomGraph MakeRandomModel(uint32_t seed);

// Blocks of convolutions of one to three axes, with pads, batch norms,
// activations, residuals, concatenations and products. Some weights are tied.
RandomGraph MakeRandomNetwork(uint32_t seed);

// The same of images with many rows, also with pools, pads, resizes and skip
// connections.
RandomGraph MakeTallNetwork(uint32_t seed);

// The same with what a model seldom has: any windows, rows that are upside down
// or apart, crops, partial updates, state, loops and branches.
RandomGraph MakeAwkwardNetwork(uint32_t seed);

// Copies on two streams. Each read of the other stream's result waits for it,
// and there are no other events.
Graph MakeTwoStreamGraph(uint32_t seed);

}  // namespace memplan
