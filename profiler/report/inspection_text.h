// What `inspect` prints: never wider than 80 columns, the most useful first.
#pragma once

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/inspection.h"

namespace memplan {

// With `colour`, it writes ANSI escapes.
void PrintInspection(const Plan& plan, const Summary& summary,
                     const Inspection& inspection, bool colour,
                     llvm::raw_ostream& out);

}  // namespace memplan
