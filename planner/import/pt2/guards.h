// The conditions on input sizes under which the traced graph is the model.
// PyTorch saves them as Python: `(L['x'].size()[0] % 2) == 0`.
#pragma once

#include "planner/import/pt2/json.h"
#include "planner/import/pt2/program.h"

namespace memplan::pt2 {

// Refuses sizes that make a guard false, as PyTorch does, even a size of 1.
// A guard that cannot be evaluated passes. `program` was parsed from `root`.
void CheckGuards(Json root, const Program& program);

}  // namespace memplan::pt2
