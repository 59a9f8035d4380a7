// Gives another runtime's model a new plan. The format must have a host. Errors
// do not name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "planner/driver/formats.h"
#include "planner/driver/planner.h"

namespace memplan {

// The plan that ApplyToHostFile would write. The options have their defaults.
llvm::Expected<Planned> PlanForHost(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    const PlanOptions& options);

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
