#pragma once

#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// A note for each input whose values no rank uses.
std::vector<std::string> NoteUnreadInputs(const Plan& plan);

}  // namespace memplan
