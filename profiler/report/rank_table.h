#pragma once

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/summary.h"

namespace memplan {

// Every rank's figures, with a run of equal ranks in one row.
void PrintRanks(const Summary& summary, llvm::raw_ostream& out);

}  // namespace memplan
