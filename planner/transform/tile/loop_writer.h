#pragma once

#include <cstdint>
#include <vector>

#include "planner/transform/tile/stretch.h"

namespace memplan {

// The stretch's nodes with those inside it as a loop over slices of `count`
// units, and once more for any remainder. Adds their storages to `graph`, which
// began as a copy of the stretch's. `index` counts the whole slices.
std::vector<Node> WriteLoop(const Stretch& stretch, int64_t count,
                            VariableId index, Graph& graph);

}  // namespace memplan
