#pragma once

#include "profiler/verify/findings.h"
#include "profiler/verify/rank_contexts.h"

namespace memplan {

// Plays each entry point on all ranks, with every step that communicates
// blocking, in list order, until its partners have reached theirs. The order of
// play cannot change the outcome, since a step that can complete stays so.
// Takes a few operations for each transfer of each rank.
void CheckTransfers(const Plan& plan, const RanksByProgram& ranks_by_program,
                    Findings& findings);

}  // namespace memplan
