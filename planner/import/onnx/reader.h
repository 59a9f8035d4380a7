#pragma once

#include <span>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/graph.h"

namespace memplan {

// Reads an ONNX model and lowers it to primitives, in the file's order. A node
// that computes only from constants becomes a weight.
//
// `dims` binds dynamic dimensions, by symbol or as `value.axis`. Only constants
// that decide a shape are read or computed before a storage's `contents` is
// called. Versions are not yet numbered. Errors do not name the file.
llvm::Expected<Graph> ReadOnnx(const std::string& path,
                               std::span<const DimBinding> dims);

// The same, but each quantised operator is one opaque step. As float steps it
// would have temporaries that no kernel of integers uses, and a result that may
// lie over its inputs.
llvm::Expected<Graph> ReadOnnxForOwnKernels(const std::string& path,
                                            std::span<const DimBinding> dims);

// The paths of the files that the model names as external data.
llvm::Expected<std::vector<std::string>> OnnxDataFiles(const std::string& path);

}  // namespace memplan
