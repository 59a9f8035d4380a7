// A measured run in the Trace Event Format, which Perfetto and Chrome open.
#pragma once

#include "llvm/Support/raw_ostream.h"
#include "profiler/measure/profile.h"

namespace memplan {

// The rank is a process, with a thread for each stream and counters for its
// memory. The profile must be a completed one of that rank.
void WriteChromeTrace(const Plan& plan, uint32_t rank, const Profile& profile,
                      llvm::raw_ostream& out);

}  // namespace memplan
