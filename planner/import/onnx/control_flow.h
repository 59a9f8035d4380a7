#pragma once

#include <vector>

#include "planner/import/onnx/lower.h"

namespace memplan::onnx {

// Lowers If, Loop or Scan to a region, and gives the node's results. What the
// runtime could not run faithfully gets an opaque step, so it is only planned.
std::vector<Value> LowerControlFlow(Call& call, Lowerer& lowerer);

}  // namespace memplan::onnx
