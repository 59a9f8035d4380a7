// A baseline as JSON. Teams commit these files, so every later release must
// open them: only add keys, and raise the version if an older memplan would
// misjudge a model without them.
#pragma once

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "profiler/gate/baseline.h"

namespace memplan {

void WriteBaselineJson(const Baseline& baseline, llvm::raw_ostream& out);

// Each option that is known has the right type, or is null or absent.
llvm::Expected<Baseline> ReadBaselineJson(llvm::StringRef text);

}  // namespace memplan
