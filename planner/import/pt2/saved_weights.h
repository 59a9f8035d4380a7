#pragma once

#include <vector>

#include "planner/import/pt2/archive.h"
#include "planner/import/pt2/program.h"
#include "planner/ir/graph.h"

namespace memplan::pt2 {

// Every parameter, buffer and constant, used or not. Those that share an entry
// of the archive are one, and one without data has the size of its shape.
std::vector<SavedWeight> ListSavedWeights(const Archive& archive,
                                          const Program& program);

}  // namespace memplan::pt2
