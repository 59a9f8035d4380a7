// A buffer list as an input. Errors do not name the file.
#pragma once

#include "planner/driver/planner.h"

namespace memplan {

// Without pools in the options, those that the list names are used.
llvm::Expected<Planned> PlanBufferList(PooledList list, PlanOptions options);

llvm::Expected<Planned> PlanListFile(const InputFile& file,
                                     const PlanOptions& options);

llvm::Expected<Audit> AuditListFile(const InputFile& file,
                                    std::optional<int64_t> alignment);

// Of what a list asks for, whatever its order and offsets.
uint64_t Fingerprint(std::span<const Buffer> buffers);

}  // namespace memplan
