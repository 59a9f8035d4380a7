#pragma once

#include "planner/import/pt2/builder.h"

namespace memplan::pt2 {

// Appends the steps of a graph whose inputs are bound, and binds its values.
void LowerNodes(const SourceGraph& graph, Builder& builder);

}  // namespace memplan::pt2
