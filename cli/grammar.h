// The command line's commands and flags.
#pragma once

#include <span>
#include <string>

#include "cli/commands.h"

namespace memplan {

// `arguments` lack the program's name.
llvm::Error ParseAndExecute(std::span<const std::string> arguments,
                            const Caller& caller, Report& report);

}  // namespace memplan
