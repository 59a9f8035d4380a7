// Gives another runtime's model a new plan. The format must have a host. Errors
// do not name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/driver/formats.h"
#include "planner/driver/planner.h"

namespace memplan {

struct Applied {
  // Nothing may be written if this has findings, or misses a limit.
  Planned planned;
  // The new file; none if it would be the old one.
  std::optional<std::string> file;
  // What a budget did to the model. Its own `file` is empty.
  RewrittenModel rewritten;
  // The host's whole need for the old file, on each target.
  std::vector<fb::HostNeedT> old_needs;
  // Of PlanForHost: whether the old file's own plan has faults.
  bool was_invalid = false;
};

// `planned` is memplan's placement for the file as it is, and has no
// `applied_bytes` if `apply` would refuse that. Only a host with a tensor arena
// gets a new file. The options have their defaults.
llvm::Expected<Applied> PlanForHost(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    const PlanOptions& options);

// The new file is verified, and `planned` has its needs. A target that cannot
// run the model is left out with a note, unless none can.
llvm::Expected<Applied> ApplyToHostFile(const InputFormat& format,
                                        std::span<const std::byte> file,
                                        PlanOptions options);

}  // namespace memplan
