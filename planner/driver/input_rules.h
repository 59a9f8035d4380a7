#pragma once

#include <span>

#include "llvm/Support/Error.h"
#include "planner/driver/options.h"

namespace memplan {

// Gives each input its policy, and takes the external ones out of the arena.
// Of two rules for one name, the later holds.
llvm::Expected<Job> ApplyInputRules(Job job, std::span<const InputRule> rules);

}  // namespace memplan
