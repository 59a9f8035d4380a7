// All that `inspect` finds out about one rank.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/rollups.h"
#include "profiler/report/summary.h"

namespace memplan {

struct Advice {
  // Names the kind of advice in JSON.
  const char* key = "";
  // The most that following it could save.
  int64_t bytes = 0;
  std::string text;
};

struct Inspection {
  RankSummary rank;
  Peak peak;
  KindShares kinds;
  std::vector<StateGroup> state;
  std::vector<ModuleShare> modules;
  std::vector<BufferGroup> lines;
  std::vector<BufferGroup> operators;
  std::vector<BufferGroup> alike;
  std::vector<LocalPeak> local_peaks;
  // The most bytes first.
  std::vector<Advice> advice;

  // What the arena has beyond the live peak.
  int64_t unused_bytes() const { return rank.arena_bytes - peak.peak.bytes; }
};

Inspection InspectRank(const Plan& plan, const RankSummary& rank);

// Which flags of --mode train or decode would lower the rank's total, the most
// bytes first. Empty for any other plan.
std::vector<Advice> AdviseOnSettings(const Plan& plan, const RankSummary& rank,
                                     const Peak& peak);

// Never wider than 80 columns, the most useful first.
// With `colour`, it writes ANSI escapes.
void PrintInspection(const Plan& plan, const Summary& summary,
                     const Inspection& inspection, bool colour,
                     llvm::raw_ostream& out);

}  // namespace memplan
