// What a plan remembers of the model, which its rewrites would otherwise hide.
#pragma once

#include "planner/driver/schedules.h"

namespace memplan {

// Adds the stored weights, the gradients' size and any early update.
void RecordGivenFacts(const Graph& given, Scheduled& scheduled);

}  // namespace memplan
