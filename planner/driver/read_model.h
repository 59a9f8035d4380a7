#pragma once

#include <span>

#include "planner/driver/input_file.h"
#include "planner/import/onnx/reader.h"
#include "planner/import/pt2/reader.h"
#include "schema/error.h"

namespace memplan {

// Of a .pt2 or .onnx file. The readers' errors do not name it.
inline llvm::Expected<Graph> ReadModel(const InputFile& file,
                                       std::span<const DimBinding> dims) {
  MEMPLAN_ASSIGN_OR_RETURN(const InputFile::Kind kind, file.Classify());
  const auto read = kind == InputFile::Kind::kOnnx ? ReadOnnx : ReadPt2;
  return read(file.path(), dims);
}

}  // namespace memplan
