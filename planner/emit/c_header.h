// A plan's offsets and sizes as a C header; docs/edge.md describes it.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "runtime/core/plan.h"

namespace memplan {

// Every name in it begins with the stem of `path`.
llvm::Error WriteCHeader(const Plan& plan, llvm::StringRef path,
                         llvm::raw_ostream& out);

}  // namespace memplan
