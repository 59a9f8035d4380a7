// Reports for an 80-column terminal.
#pragma once

#include <cstdint>
#include <string>

#include "llvm/Support/raw_ostream.h"
#include "profiler/measure/profile.h"
#include "profiler/report/peak.h"
#include "profiler/report/summary.h"

namespace memplan {

// "1.57 GiB".
std::string FormatBytes(int64_t bytes);

// "75%", and "<1%" or ">99%" where rounding would mislead.
std::string FormatPercent(int64_t part, int64_t whole);

// One sentence that shows the sum and any shortfall.
std::string DescribeVerdict(const Plan& plan, const Summary& summary,
                            const Verdict& verdict);

void PrintSummary(const Plan& plan, const Summary& summary,
                  llvm::raw_ostream& out);

// The two parts of a summary: a table of all ranks, and one rank in detail.
void PrintRanks(const Summary& summary, llvm::raw_ostream& out);
void PrintRankFigures(const Plan& plan, const Summary& summary,
                      const RankSummary& rank, llvm::raw_ostream& out);

// The largest buffers at the peak, under a heading.
void PrintPeakBuffers(const Peak& peak, llvm::raw_ostream& out);

void PrintProfile(const RankSummary& planned, const Profile& profile,
                  llvm::raw_ostream& out);

}  // namespace memplan
