// Dimensions that exporters name by a formula: "past + 1", "2*n", "h//2".
#pragma once

#include <cstdint>
#include <optional>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"

namespace memplan::onnx {

using SymbolLookup =
    llvm::function_ref<std::optional<int64_t>(llvm::StringRef symbol)>;

// Takes integers, symbols, brackets, + - * // and %. Nothing if the text is no
// such formula, a symbol has no value, or the result is negative or overflows.
// Each symbol is looked up even after one has failed.
std::optional<int64_t> EvaluateFormula(llvm::StringRef text,
                                       SymbolLookup lookup);

}  // namespace memplan::onnx
