#pragma once

#include <cstdint>

#include "planner/transform/rewrite.h"

namespace memplan {

// Removes copies and exact identities, by letting readers view the source or
// producers write the destination, and stores a constant that is only read as
// one element. Never raises the live peak. Runs before NumberVersions.
Rewritten ElideCopies(Graph graph, int64_t alignment);

}  // namespace memplan
