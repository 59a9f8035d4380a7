// What the rewrites of a plan saved and cost.
#pragma once

#include <string>

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/summary.h"

namespace memplan {

// Also what `--arena-budget min` would save, if the plan knows.
void PrintRewrites(const RankSummary& rank, llvm::raw_ostream& out);

// One sentence on the rank's `smallest_bytes`, which it must have.
std::string DescribeSmallest(const RankSummary& rank);

}  // namespace memplan
