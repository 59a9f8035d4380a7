// From the paths that the user typed to open files.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "planner/driver/planner.h"

namespace memplan {

// For one run of arguments. A shell's wildcard puts rank10 before rank2. Paths
// in that order which differ only in their numbers are put in the numbers'
// order; any others stay.
std::vector<std::string> UndoWildcardOrder(std::vector<std::string> paths);

// One file for each rank.
llvm::Expected<std::vector<InputFile>> OpenAll(
    const std::vector<std::string>& paths);

// With the external data of ONNX models, which may be a safetensors file too.
llvm::Expected<std::vector<std::string>> SourcePaths(
    std::span<const InputFile> inputs);

// Borrows the file.
llvm::Expected<Plan> LoadPlan(const InputFile& file);

}  // namespace memplan
