// Operators that call subgraphs. Each function is false for any other node.
#pragma once

#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// `no_grad` and `autocast`.
bool InlineWrapper(const SourceNode& node, ProgramImporter& importer);

// `cond`, `map`, `scan` and `while_loop`, as regions.
bool LowerControlFlow(const SourceNode& node, ProgramImporter& importer);

}  // namespace memplan::pt2
