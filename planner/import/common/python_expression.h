// Python's arithmetic and logic, in which a .pt2 states its guards and an ONNX
// file names dimensions: "past + 1", "h // 2", "n % 8 == 0 or n < 4".
#pragma once

#include <optional>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"
#include "planner/ir/scalar.h"

namespace memplan {

// Empty if unknown. That is not yet a failure: `n == 0 or 8 % n == 0` holds
// at 0.
using MaybeNumber = std::optional<Scalar>;

bool IsWordCharacter(char c);

// The text that is still to be read.
class PythonTokens {
 public:
  explicit PythonTokens(llvm::StringRef text) : rest_(text) {}

  // Skips spaces, and the token if it is next.
  bool Take(llvm::StringRef token);
  llvm::StringRef TakeWhile(llvm::function_ref<bool(char)> belongs);
  bool done() const { return rest_.trim().empty(); }

 private:
  llvm::StringRef rest_;
};

// The value of a variable. It may take the subscripts and attributes that
// follow the name, and throws Unsupported if it cannot read them.
using VariableLookup =
    llvm::function_ref<MaybeNumber(llvm::StringRef name, PythonTokens& rest)>;

// Empty also for any other syntax. Each variable is looked up even after one
// was unknown.
MaybeNumber EvaluatePython(llvm::StringRef text, VariableLookup lookup);

}  // namespace memplan
