// Symbolic sizes, as sympy's srepr prints them:
//   Add(Mul(Integer(2), Symbol('s0', positive=True)), Integer(-1))
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "planner/ir/scalar.h"

namespace memplan {

using SymbolValues = std::map<std::string, int64_t>;

// The least and the greatest value, both allowed.
using SymbolBounds = std::map<std::string, std::pair<int64_t, int64_t>>;

inline bool IsSymbol(std::string_view expression) {
  return expression.starts_with("Symbol");
}

struct Evaluation {
  std::optional<Scalar> value;
  // The symbols that have no value.
  std::set<std::string> unbound;
  // Why there is no value although every symbol has one.
  std::string fault;
};

// If it uses any of `bounds`, the value is one that it cannot exceed.
Evaluation Evaluate(llvm::StringRef expression, const SymbolValues& symbols,
                    const SymbolBounds& bounds = {});

// Applies a sympy function to one or more arguments. Nothing if the function is
// unknown, overflows or divides by zero.
std::optional<Scalar> TryApply(llvm::StringRef function,
                               llvm::ArrayRef<Scalar> arguments);

}  // namespace memplan
