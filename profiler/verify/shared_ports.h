#pragma once

#include "profiler/verify/findings.h"
#include "profiler/verify/rank_contexts.h"

namespace memplan {

// Ports of one name must agree in type and in whole shape, and the ranks' parts
// of an output must cover it. Ranks that came from separate models, with no
// layout between them, share no ports.
void CheckSharedPorts(const Plan& plan, const RanksByProgram& ranks_by_program,
                      Findings& findings);

}  // namespace memplan
