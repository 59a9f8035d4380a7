// A functional collective only starts its work, and `wait_tensor` ends it. One
// file does not say who takes part, so the reader leaves both opaque.
#pragma once

#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

// One step for each tensor, whose result is that tensor itself.
void LowerWait(AtenCall& call);

// Makes each wait update the collective's result and read its input, so that
// both live until then. Adds the waits that are missing at the end, and drops
// those that have nothing to wait for.
void HoldUntilWaits(EntryPoint& entry);

}  // namespace memplan::pt2
