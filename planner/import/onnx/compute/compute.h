// What the rules that do arithmetic share.
#pragma once

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {

// The shape of an input. Refuses a rank outside [least, most].
const Dims& RankedShape(const OnnxCall& call, size_t input, size_t least,
                        size_t most = SIZE_MAX);

// `whole / parts`. Refuses a division that is not exact.
int64_t Divide(int64_t whole, int64_t parts);

// Declares the first result to have the first input's type and shape.
void DeclareLikeInput(OnnxCall& call);
Tensor ResultLikeInput(OnnxCall& call);

// The type that an attribute names, unless it is absent or 0.
Type TypeAttribute(const OnnxCall& call, llvm::StringRef name, Type fallback);

// By NumPy's rules for matmul. Refuses operands that do not fit.
Dims ProductShape(const Dims& a, const Dims& b);
// That of Gemm, by its attributes.
Dims GemmShape(const OnnxCall& call, size_t a, size_t b);

// y[..., :] = table[ids[...], :]
void GatherRows(OnnxCall& call, const Tensor& table, const Tensor& ids,
                const Tensor& y);

// Applies the `activation` of a fused operator to its result, in place.
void ActivateFused(OnnxCall& call, const Tensor& y,
                   const std::vector<double>& parameters);

}  // namespace memplan::onnx
