// A plan's offsets and sizes as a C header; docs/edge.md describes it.
#pragma once

#include <string>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "runtime/core/plan.h"

namespace memplan {

// The stem of `path`, as a name in capitals.
std::string MacroPrefix(llvm::StringRef path);

// Every name in it begins with that.
llvm::Error WriteCHeader(const Plan& plan, llvm::StringRef path,
                         llvm::raw_ostream& out);

}  // namespace memplan
