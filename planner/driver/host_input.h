// A model for another runtime as an input: planning it, and verifying the plan
// that it carries. The format must have a host. Errors do not
// name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "planner/driver/formats.h"
#include "planner/driver/layout.h"
#include "planner/driver/planner.h"

namespace memplan {

llvm::Expected<Planned> PlanHostFile(const InputFormat& format,
                                     std::span<const std::byte> file,
                                     PlanOptions options);

// Offsets must be multiples of the options' alignment, or else of their
// elements' size. The options go into the plan, so that their limits are
// judged.
llvm::Expected<Audit> AuditHostFile(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    PlanOptions options);

Sharing SharingOf(const PlanOptions& options);
Job JobOf(const HostModel& model);

// With the host's arenas, all empty.
ArenaLayout EmptyLayout(const HostModel& model, LayoutTask task);

// The layout that the file has. SlotFaults must have found none.
ArenaLayout LayoutInFile(const HostModel& model, LayoutTask task,
                         int64_t alignment);

llvm::Expected<Planned> AssembleForHost(const InputFormat& format,
                                        const HostModel& model, const Job& job,
                                        const PlanOptions& options,
                                        ArenaLayout layout);

// A file does not record its alignment, and its host does not check it. This is
// the most, up to `alignment`, that its offsets keep to.
int64_t AlignmentInFile(const HostModel& model, int64_t alignment);

}  // namespace memplan
