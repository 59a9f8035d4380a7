#pragma once

#include "planner/transform/rewrite.h"

namespace memplan {

// Removes the steps whose results nothing needs, the regions that this leaves
// empty, and optional results that nothing reads. Opaque steps and events stay.
// Runs before NumberVersions.
Rewritten RemoveDeadCode(Graph graph);

}  // namespace memplan
