// Operators that call subgraphs. Each function is false for any other node.
#pragma once

#include "planner/import/pt2/builder.h"

namespace memplan::pt2 {

// `no_grad` and `autocast`.
bool InlineWrapper(const SourceNode& node, Builder& builder);

// `cond`, `map`, `scan` and `while_loop`, as regions.
bool LowerControlFlow(const SourceNode& node, Builder& builder);

}  // namespace memplan::pt2
