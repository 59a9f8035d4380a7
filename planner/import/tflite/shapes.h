#pragma once

#include "llvm/Support/Error.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Replaces the stored shapes that the host's kernels rewrite before it plans,
// and sets each tensor's `bytes`.
llvm::Error SizeTensors(Model& model);

}  // namespace memplan::tflite
