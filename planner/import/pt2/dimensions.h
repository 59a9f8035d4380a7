// Turns the user's --dim flags into values for the program's symbols.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "planner/import/common/sympy.h"
#include "planner/ir/graph.h"

namespace memplan::pt2 {

// An input's extent that is not a constant, or an integer input.
struct DynamicAxis {
  std::string name;  // "input_ids.1"
  llvm::StringRef expression;
};

// Both ends are allowed.
struct SymbolRange {
  int64_t least = 0;
  int64_t most = INT64_MAX;
};

struct BoundDimensions {
  SymbolValues symbols;
  // One axis for each symbol.
  std::vector<DimBinding> axes;
};

BoundDimensions BindDimensions(std::span<const DynamicAxis> axes,
                               const std::map<std::string, SymbolRange>& ranges,
                               std::span<const DimBinding> given);

}  // namespace memplan::pt2
