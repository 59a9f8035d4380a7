// einsum, as views, sums and matrix products from left to right.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "planner/build/builder.h"

namespace memplan {

// Gives a view if the equation only rearranges its one operand. Otherwise it
// writes the tensor that `result` gives for the shape. Throws Unsupported if
// the equation does not fit the operands.
OptionalTensor Einsum(Builder& build, llvm::StringRef equation,
                      llvm::ArrayRef<Tensor> operands,
                      llvm::function_ref<Tensor(const Dims&)> result);

}  // namespace memplan
