// Planning for TFLite Micro and ExecuTorch. Errors do not name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/driver/host_formats.h"
#include "planner/driver/planner.h"

namespace memplan {

llvm::Expected<Planned> PlanHostFile(const HostFormat& format,
                                     std::span<const std::byte> file,
                                     const PlanOptions& options);

// The plan that a file carries.
struct HostAudit {
  // False if the host plans the model when it loads it.
  bool has_plan = false;
  // None if the faults are too gross to write it down.
  std::optional<Planned> planned;
  std::vector<std::string> findings;
  std::vector<std::string> notes;
  int64_t host_bytes = 0;
};

// Offsets must be multiples of `alignment`, or else of their elements' size.
llvm::Expected<HostAudit> AuditHostFile(const HostFormat& format,
                                        std::span<const std::byte> file,
                                        std::optional<int64_t> alignment);

struct Applied {
  // Nothing may be written if this has findings.
  Planned planned;
  // The new file, verified; none if it would be the old one.
  std::optional<std::string> file;
  int64_t host_bytes = 0;
  int64_t applied_bytes = 0;
};

llvm::Expected<Applied> ApplyToHostFile(const HostFormat& format,
                                        std::span<const std::byte> file,
                                        const PlanOptions& options);

}  // namespace memplan
