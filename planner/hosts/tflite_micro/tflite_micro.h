#pragma once

#include <cstddef>
#include <span>

#include "llvm/Support/Error.h"
#include "planner/ir/host_model.h"

namespace memplan {

// A .tflite model as TFLite Micro plans it: one arena, the head, and a step for
// each operator and each entry into a subgraph. `file` must outlive the result
// and be aligned to 16.
llvm::Expected<HostModel> ReadTflite(std::span<const std::byte> file,
                                     Sharing sharing);

}  // namespace memplan
