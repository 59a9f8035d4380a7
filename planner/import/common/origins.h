// Where nodes came from.
#pragma once

#include <string>

#include "llvm/ADT/StringRef.h"
#include "planner/ir/graph.h"

namespace memplan {

bool IsInsideTorch(llvm::StringRef file);

// From a Python stack trace: its innermost frame outside PyTorch, if it has
// one.
void SetSource(llvm::StringRef trace, Origin& origin);

// "node 'name' (operator at file:line): `message`".
std::string AboutNode(const Origin& origin, llvm::StringRef message);

}  // namespace memplan
