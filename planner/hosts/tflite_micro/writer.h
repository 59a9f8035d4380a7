#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/ir/host_model.h"

namespace memplan {

// The file with `plan` as its OfflineMemoryAllocation. `plan` is for what
// ReadTflite makes of the same file and sharing. If a plan that seems no larger
// would enlarge the head once the host adds its kernels' scratch, the file's
// own offsets are written instead: -1 where it has none.
llvm::Expected<std::string> WriteTflite(std::span<const std::byte> file,
                                        Sharing sharing, const HostPlan& plan);

}  // namespace memplan
