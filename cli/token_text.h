// Token ids as people type and save them.
#pragma once

#include <cstdint>
#include <vector>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace memplan {

struct TypedIds {
  std::vector<int64_t> ids;
  // Where they begin, from 1.
  int64_t line = 1;
};

// Numbers between commas or spaces. Each innermost pair of brackets holds one
// list, and so does each line that has numbers outside brackets, unless
// `lines_separate` is false. Otherwise errors name the line.
llvm::Expected<std::vector<TypedIds>> ParseIdLists(llvm::StringRef text,
                                                   bool lines_separate);

}  // namespace memplan
