// The checks that a model makes of its data, such as `torch._check`.
#pragma once

#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

// If so, its first argument is what it checks.
bool IsAssertion(const SourceNode& node);

void LowerAssertion(AtenCall& call);

}  // namespace memplan::pt2
