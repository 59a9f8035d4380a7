// Models that were exported one for each rank, as one job.
#pragma once

#include <span>

#include "planner/driver/planner.h"

namespace memplan {

// `job` has a normalised program for each file. Its collectives become
// transfers if all ranks are there, and else stay opaque with a note.
llvm::Expected<Planned> PlanExportedRanks(Job job,
                                          std::span<const InputFile> files,
                                          const PlanOptions& options);

}  // namespace memplan
