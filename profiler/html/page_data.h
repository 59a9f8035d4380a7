// The JSON that the page's script reads. It is no interface: the script that
// understands it is in the same file.
#pragma once

#include <string>

#include "profiler/html/page.h"

namespace memplan {

// Lives and steps are tables with one array a column, and a column that says
// nothing is left out. Their texts index `strings`, whose entry 0 is empty,
// and their times index the timeline's `times`. An integer that a double
// cannot hold is a string of digits.
llvm::Expected<std::string> PageData(const Plan& plan,
                                     const PageOptions& options);

}  // namespace memplan
