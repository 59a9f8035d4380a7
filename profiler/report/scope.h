// For which runtime and target a plan's figures hold, and what they leave out.
#pragma once

#include <string>

#include "profiler/report/summary.h"

namespace memplan {

// Needs the summary's ranks. `measured_on` names the device whose measurements
// they hold, if any.
Scope FindScope(const Plan& plan, const Summary& summary,
                const std::string& measured_on = "");

// Whole sentences, on one line.
std::string DescribeScope(const Scope& scope);

}  // namespace memplan
