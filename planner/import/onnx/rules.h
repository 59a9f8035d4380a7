// The operators that the reader knows, a file a family.
#pragma once

#include "planner/import/common/rule_table.h"
#include "planner/import/onnx/call.h"

namespace memplan::onnx {

// Operators are named "Add" in the default domain and "com.microsoft.Gelu" in
// others. Where a call stays opaque, only the results of a kView or of an
// unknown operator are taken for possible views. Control flow, which the reader
// lowers itself, has empty rules.
using Rules = RuleTable<OnnxCall>;

const Rules& AllRules();

void AddControlRules(Rules& rules);
void AddViewRules(Rules& rules);
void AddCopyRules(Rules& rules);
void AddIndexRules(Rules& rules);
void AddFactoryRules(Rules& rules);
void AddSequenceRules(Rules& rules);
// Those that do arithmetic are in compute/.
void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);
void AddWindowRules(Rules& rules);
void AddAttentionRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddRecurrentRules(Rules& rules);
void AddFourierRules(Rules& rules);
void AddQuantizedRules(Rules& rules);
void AddLowBitRules(Rules& rules);
void AddPlannedRules(Rules& rules);
void AddClassicalRules(Rules& rules);

// What the families share.

// The shape of an input. Refuses a rank outside [least, most].
const Dims& RankedShape(const OnnxCall& call, size_t input, size_t least,
                        size_t most = SIZE_MAX);

// CheckAxes, where an empty list stands for all.
Dims AxesOrAll(const Dims& given, size_t rank);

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

// These declare the first result, by the first input and the attributes.
ConvOptions DeclareConv(OnnxCall& call, size_t weight_input, Type type);
WindowOptions DeclarePool(OnnxCall& call, bool channels_last = false);

// What to do about a quantised operator that stays opaque. Empty for others.
std::string QuantizationAdvice(const OnnxCall& call);

// y[..., :] = table[ids[...], :]
void GatherRows(OnnxCall& call, const Tensor& table, const Tensor& ids,
                const Tensor& y);

// Applies the `activation` of a fused operator to its result, in place.
void ActivateFused(OnnxCall& call, const Tensor& y,
                   const std::vector<double>& parameters);

}  // namespace memplan::onnx
