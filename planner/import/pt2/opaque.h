#pragma once

#include "planner/import/pt2/call.h"
#include "planner/import/pt2/effects.h"

namespace memplan::pt2 {

// One kOpaque step: the tensor arguments in order, then the new results. See
// kBoundedArgument for the mark.
void LowerOpaque(AtenCall& call, const Effects& effects,
                 bool mark_bounded = false);

// auto_functionalized_v2 wraps a custom operator that mutates: it copies the
// bases of what is written, and the operator updates the copies.
void LowerFunctionalized(AtenCall& call);

}  // namespace memplan::pt2
