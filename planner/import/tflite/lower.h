// Lowers a .tflite file to primitives, for memplan's runtime.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <variant>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"

namespace memplan::tflite {

// The graph, in which an operator that does not run is an opaque step with a
// note, or else why no part of the model runs. Its weights borrow from `file`.
llvm::Expected<std::variant<Graph, std::string>> LowerModel(
    std::span<const std::byte> file);

}  // namespace memplan::tflite
