#pragma once

#include <span>

#include "profiler/verify/findings.h"
#include "runtime/session/names.h"
#include "profiler/verify/rank_contexts.h"

namespace memplan {

// Whether CheckCollectiveOverlaps judges how the step's operands overlap.
constexpr bool IsCollectiveOp(Op op) {
  return Communicates(op) && op != Op::kExchange;
}

// On each of the program's ranks, a collective's operands must either be apart
// or the smaller must be exactly that member's part of the larger.
void CheckCollectiveOverlaps(const Program& program,
                             std::span<const RankContext> ranks,
                             const Names& names, Findings& findings);

}  // namespace memplan
