#pragma once

#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"

namespace memplan {

// Reads a file written by torch.export.save and lowers it to primitives, in the
// exported order and with no storage that PyTorch would not have.
//
// `dims` binds dynamic dimensions, by symbol or as `input.axis`. No weight data
// is read until a storage's `contents` is called. A mutation that the export
// made functional ends the entry point as a kCopy into the state or input.
// Versions are not yet numbered. Errors do not name the file.
llvm::Expected<Graph> ReadPt2(const std::string& path,
                              std::span<const DimBinding> dims);

}  // namespace memplan
