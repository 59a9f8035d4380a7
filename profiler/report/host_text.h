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

// "`memplan apply`", with the flags that give the needs their `applied_bytes`.
std::string ApplyCommandOf(const Plan& plan);

// The first lines of a report.
void PrintNeedHeadline(const Plan& plan, const RankSummary& rank,
                       llvm::raw_ostream& out);

struct NeedRow {
  std::string label;
  std::string about;
  // One for each target.
  std::vector<std::string> cells;
};

// The targets' names, the whole, its parts, and the whole after `apply`.
std::vector<NeedRow> NeedRows(const Plan& plan, const RankSummary& rank);
void PrintNeedTable(const Plan& plan, const RankSummary& rank,
                    llvm::raw_ostream& out);

// "set_up" as "set up".
std::string PartLabel(const std::string& name);

}  // namespace memplan
