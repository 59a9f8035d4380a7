// Measures every rank of a plan, over several entry points.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "llvm/Support/JSON.h"
#include "profiler/measure/profile.h"
#include "profiler/report/summary.h"
#include "runtime/session/interface.h"

namespace memplan {

// An entry point, and whole inputs for it.
struct EntryCall {
  Interface interface;
  std::vector<Array> inputs;
};

struct RankProfile {
  // The first of those with the most live bytes.
  size_t Fullest() const;
  // The fullest's, but with the extent, the heap counts and the comparison
  // taken over all.
  Profile Overall() const;

  // One for each call, without findings or outputs.
  std::vector<Profile> calls;
};

struct JobProfile {
  // On every rank. Each names its rank and entry point if there are several.
  std::vector<std::string> findings;
  // The others are set only on rank 0, and only if every run was completed.
  std::vector<RankProfile> ranks;
  // Of the first call, whole.
  Outputs outputs;
};

// Every rank calls it, with the job's `options`. Only `detailed_ranks` keep the
// times of their steps. Each call starts from the initial state.
llvm::Expected<JobProfile> MeasureJob(const Plan& plan,
                                      const SessionOptions& options,
                                      std::span<const EntryCall> calls,
                                      std::span<const uint32_t> detailed_ranks,
                                      Peers& peers);

// For both reports, the job's profile must be rank 0's, and completed.
// Adds to what AddSummaryJson has written: the peak rank's measurements at the
// top, and each rank's in `ranks`.
void AddJobProfileJson(const Summary& summary, std::span<const EntryCall> calls,
                       const JobProfile& job, llvm::json::Object& report);

// A table of the ranks and entry points, if there are several, and then one
// rank in detail.
void PrintJobProfile(const Summary& summary, std::span<const EntryCall> calls,
                     const JobProfile& job, uint32_t rank,
                     llvm::raw_ostream& out);

}  // namespace memplan
