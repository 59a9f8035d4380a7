// Writes a plan into an ExecuTorch program.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/ir/host_model.h"

namespace memplan {

// `plan` is for what ReadPte(file, sharing) returns.
llvm::Expected<std::string> WritePte(std::span<const std::byte> file,
                                     Sharing sharing, const HostPlan& plan);

}  // namespace memplan
