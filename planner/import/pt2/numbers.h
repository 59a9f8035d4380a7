// Python's arithmetic on numbers that come from tensors.
#pragma once

#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// The node must be one that `computes_number`.
void LowerNumber(const SourceNode& node, ProgramImporter& importer);

}  // namespace memplan::pt2
