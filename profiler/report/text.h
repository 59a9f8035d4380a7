// Reports for an 80-column terminal.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "llvm/Support/raw_ostream.h"
#include "profiler/measure/profile.h"
#include "profiler/report/peak.h"
#include "profiler/report/rollups.h"
#include "profiler/report/summary.h"

namespace memplan {

// "1.57 GiB".
std::string FormatBytes(int64_t bytes);

// "75%", and "<1%" or ">99%" where rounding would mislead.
std::string FormatPercent(int64_t part, int64_t whole);

// "1 buffer", "1,024 buffers".
std::string FormatCount(int64_t count, const char* noun);

std::string ReplaceAll(llvm::StringRef text, llvm::StringRef from,
                       llvm::StringRef to);

// One sentence on the rank's `smallest_bytes`, which it must have.
std::string DescribeSmallest(const RankSummary& rank);

// One sentence that shows the sum and any shortfall.
std::string DescribeVerdict(const Plan& plan, const Summary& summary,
                            const Verdict& verdict);

// Those that are met, and where all of them hold.
void PrintVerdicts(const Plan& plan, const Summary& summary,
                   llvm::raw_ostream& out);

void PrintSummary(const Plan& plan, const Summary& summary,
                  llvm::raw_ostream& out);

// Every rank's figures, with a run of equal ranks in one row.
void PrintRanks(const Summary& summary, llvm::raw_ostream& out);

// "3", or "0-7".
std::string FormatRankRun(size_t first, size_t count);

// One rank in detail.
void PrintRankFigures(const Plan& plan, const Summary& summary,
                      const RankSummary& rank, llvm::raw_ostream& out);

// The largest buffers at the peak, under a heading.
void PrintPeakBuffers(const Peak& peak, llvm::raw_ostream& out,
                      const std::string& whose = "");

void PrintProfile(const RankSummary& planned, const Profile& profile,
                  llvm::raw_ostream& out);

// "aten.mm.default" as "mm".
std::string ShortOperator(llvm::StringRef op);

// "mm at model.py:12 in layers.0.mlp". The module is the first to be cut.
std::string DescribePlace(const StepInfo& info, int columns);

// The largest of `alike` in detail, and the sum of the rest.
void PrintBufferGroups(const Peak& peak, std::span<const BufferGroup> alike,
                       llvm::raw_ostream& out);

// Live bytes over time. The peak must not be empty.
void PrintChart(const Peak& peak, llvm::raw_ostream& out);

}  // namespace memplan
