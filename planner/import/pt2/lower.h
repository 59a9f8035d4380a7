#pragma once

#include "planner/import/pt2/importer.h"

namespace memplan::pt2 {

// Appends the steps of a graph whose inputs are bound, and binds its values.
void LowerNodes(const SourceGraph& graph, ProgramImporter& importer);

}  // namespace memplan::pt2
