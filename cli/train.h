#pragma once

#include "cli/commands.h"

namespace memplan {

llvm::Error TrainCommand(const Flags& flags, Report& report);

}  // namespace memplan
