// The families of rules that do arithmetic, and what they share.
#pragma once

#include "planner/import/onnx/rules.h"

namespace memplan::onnx {

void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);
void AddWindowRules(Rules& rules);
void AddAttentionRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddQuantizedRules(Rules& rules);
void AddPlannedRules(Rules& rules);
void AddClassicalRules(Rules& rules);

// The shape of an input. Refuses a rank outside [least, most].
const Dims& RankedShape(const Call& call, size_t input, size_t least,
                        size_t most = SIZE_MAX);

// `whole / parts`. Refuses a division that is not exact.
int64_t Divide(int64_t whole, int64_t parts);

// Declares the first result to have the first input's type and shape.
void DeclareLikeInput(Call& call);
Tensor ResultLikeInput(Call& call);

// The type that an attribute names, unless it is absent or 0.
Type TypeAttribute(const Call& call, llvm::StringRef name, Type fallback);

// The axes [first, rank).
Dims AxesFrom(size_t first, size_t rank);

// What remains of a shape after a reduction over the axes.
Dims ReducedShape(const Dims& shape, const Dims& axes, bool keep_axes = true);

// By NumPy's rules for matmul. Refuses operands that do not fit.
Dims ProductShape(const Dims& a, const Dims& b);
// That of Gemm, by its attributes.
Dims GemmShape(const Call& call, size_t a, size_t b);

// The type in which to keep the intermediate results of a formula: 16-bit
// floats would overflow or lose most of their digits.
DType Widened(DType dtype);
// `y` itself if it has that type, else a temporary.
Tensor Workspace(Call& call, const Tensor& y);

// A temporary that holds first, first + step, ... in C order, as i64.
Tensor Count(Call& call, const Dims& shape, int64_t first = 0,
             int64_t step = 1);

// y[..., :] = table[ids[...], :]
void GatherRows(Call& call, const Tensor& table, const Tensor& ids,
                const Tensor& y);

// Applies the `activation` of a fused operator to its result, in place.
void ActivateFused(Call& call, const Tensor& y,
                   const std::vector<double>& parameters);

}  // namespace memplan::onnx
