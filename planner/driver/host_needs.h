// All that a host needs for its models' files, on each of its targets. The
// format must have a host, and the options must have passed CheckOptionsFor.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "planner/driver/formats.h"
#include "planner/driver/planner.h"

namespace memplan {

// The options' target, or else all the host's. Never empty.
std::vector<fb::Target> HostTargets(const InputFormat& format,
                                    const PlanOptions& options);

// One need for each of those, for files that share their memory. None has
// `applied_bytes`. Errors do not name a file.
llvm::Expected<std::vector<fb::HostNeedT>> HostNeeds(
    const InputFormat& format,
    std::span<const std::span<const std::byte>> files,
    const PlanOptions& options);

// Writes the needs into the files' plan, which reports then judge by them.
llvm::Expected<Planned> WithHostNeeds(
    Planned planned, std::span<const std::span<const std::byte>> files,
    std::vector<fb::HostNeedT> needs, const PlanOptions& options);

// The plan that `apply` would write, with what the files need before and after.
// Several files become entry points that share one arena. Errors name the file.
llvm::Expected<Planned> PlanOnHost(const InputFormat& format,
                                   std::span<const InputFile> files,
                                   const PlanOptions& options);

}  // namespace memplan
