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

// One sentence that shows the sum and any shortfall.
std::string DescribeVerdict(const Plan& plan, const Summary& summary,
                            const Verdict& verdict);

void PrintSummary(const Plan& plan, const Summary& summary,
                  llvm::raw_ostream& out);

// Live bytes over time, and the buffers at the peak.
void PrintPeak(const Peak& peak, llvm::raw_ostream& out);
void PrintPeakBuffers(const Peak& peak, llvm::raw_ostream& out);

void PrintProfile(const RankSummary& planned, const Profile& profile,
                  llvm::raw_ostream& out);

}  // namespace memplan
