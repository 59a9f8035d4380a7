#pragma once

#include <cstdint>

#include "planner/transform/rewrite.h"

namespace memplan {

// Removes copies and exact identities, by letting readers view the source or
// producers write the destination, and stores a constant that is only read as
// one element. Never raises the live peak. Runs before NumberVersions.
Rewritten ElideCopies(Graph graph, int64_t alignment);

// Lets the producers of a value write it where it would be copied to, in a part
// of a larger one. Never raises the live peak. Runs before NumberVersions.
Rewritten ElideConcats(Graph graph, int64_t alignment);

// Removes the steps whose results nothing needs, the regions that this leaves
// empty, and optional results that nothing reads. Opaque steps and events stay.
// Runs before NumberVersions.
Rewritten RemoveDeadCode(Graph graph);

}  // namespace memplan
