// A model for another runtime as an input: planning it, verifying the plan that
// it carries and replacing that. The format must have a host. Errors do not
// name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "planner/driver/formats.h"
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

struct Applied {
  // Nothing may be written if this has findings.
  Planned planned;
  // The new file, verified; none if it would be the old one.
  std::optional<std::string> file;
  int64_t host_bytes = 0;
  int64_t applied_bytes = 0;
};

llvm::Expected<Applied> ApplyToHostFile(const InputFormat& format,
                                        std::span<const std::byte> file,
                                        PlanOptions options);

}  // namespace memplan
