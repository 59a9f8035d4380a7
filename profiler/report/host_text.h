// What reports say of a host's needs. The rank must have some.
#pragma once

#include <string>
#include <vector>

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/summary.h"

namespace memplan {

// One sentence on the largest need, without its full stop.
std::string DescribeNeed(const Plan& plan, const RankSummary& rank);

// A sentence if the host cannot run the model, and one if a part is unknown.
std::vector<std::string> DescribeObstacles(const Plan& plan,
                                           const RankSummary& rank);

// For a verdict on the needs. It shows the sum, and what would help.
std::string DescribeHostVerdict(const Plan& plan, const RankSummary& rank,
                                const Verdict& verdict);

// The first lines of a report.
void PrintNeedHeadline(const Plan& plan, const RankSummary& rank,
                       llvm::raw_ostream& out);

// A row for each part, and a column for each target.
void PrintNeedTable(const Plan& plan, const RankSummary& rank,
                    llvm::raw_ostream& out);

// "set_up" as "set up".
std::string PartLabel(const std::string& name);

}  // namespace memplan
