// Plans a model as its baseline was planned.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "planner/driver/planner.h"

namespace memplan {

// `stored` are a baseline's options, or empty; flags take their place, except
// --capacity, which only judges. Unless `flags.update`, a flag that changes an
// option is an error. Other differences go to `notes`.
llvm::Expected<Planned> PlanLikeBaseline(std::span<const InputFile> inputs,
                                         const Flags& flags,
                                         const llvm::json::Object& stored,
                                         std::vector<std::string>& notes);

}  // namespace memplan
