#pragma once

#include <string>

#include "planner/import/onnx/model.h"

namespace memplan::onnx {

// Streams `size_bytes` of a tensor whose data is in a file beside the model.
// Refuses at once a location that leaves the model's folder. The file is not
// looked at until the result is called.
Contents ExternalContents(const std::string& model_path,
                          const SourceTensor& tensor, int64_t size_bytes);

}  // namespace memplan::onnx
