#pragma once

#include <cstdint>

#include "planner/transform/rewrite.h"

namespace memplan {

enum class Grain : uint8_t {
  // Slices stay thick enough for kernels to run at full speed.
  kEfficient,
  kAny,
};

// Runs chains of nodes that are independent along an axis a slice at a time, so
// that only a slice of the values between them exists at once. Takes the loops
// that reach the goal in the least added time; if none do, those that come
// closest. Runs before NumberVersions.
Rewritten Tile(const Graph& graph, const Goal& goal,
               Grain grain = Grain::kEfficient);

}  // namespace memplan
