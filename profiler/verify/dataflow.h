#pragma once

#include "profiler/verify/findings.h"
#include "profiler/verify/step_order.h"
#include "runtime/session/names.h"

namespace memplan {

// Checks that every operand of an entry point finds the value that it expects,
// whatever the offsets are and however the streams interleave.
void CheckDataflow(const Program& program, const fb::EntryPoint& entry,
                   const StepOrder& order, const Names& names,
                   Findings& findings);

}  // namespace memplan
