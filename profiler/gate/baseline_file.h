// A baseline as JSON. Teams commit these files, so every later release must
// open them: only add keys, and raise the version if an older memplan would
// misjudge a model without them.
#pragma once

#include <string>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "profiler/gate/baseline.h"

namespace memplan {

void WriteBaselineJson(const Baseline& baseline, llvm::raw_ostream& out);

// Does not look inside the options.
llvm::Expected<Baseline> ReadBaselineJson(llvm::StringRef text);

// Adds the remedies to what is wrong with a baseline.
llvm::Error DamagedBaseline(const std::string& fault);

}  // namespace memplan
