#pragma once

#include "cli/commands.h"

namespace memplan {

llvm::Error GenerateCommand(const Flags& flags, Report& report);

}  // namespace memplan
