// The gate's judgement of all that a host needs.
#pragma once

#include <string>
#include <vector>

#include "profiler/gate/comparison.h"

namespace memplan {

// The targets of `now` that `before` has no need for. None if either has no
// needs at all.
std::vector<std::string> TargetsNotRecorded(const RankBaseline& before,
                                            const RankBaseline& now);

// Adds two figures for each target that both have, the parts that made them
// regress, and conditions on what the host cannot run or memplan cannot read.
void CompareNeeds(const RankBaseline& before, const RankBaseline& now,
                  GrowthTolerance tolerance, GateResult& result);

// The parts of the largest need, for a model that does not fit.
std::vector<PartCause> ListParts(const RankBaseline& now);

}  // namespace memplan
