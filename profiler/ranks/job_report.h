// A job's profile as JSON and as text. It must be rank 0's, and completed.
#pragma once

#include <span>

#include "llvm/Support/JSON.h"
#include "profiler/ranks/job_profile.h"
#include "profiler/report/summary.h"

namespace memplan {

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
