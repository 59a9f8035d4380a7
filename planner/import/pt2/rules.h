// The ATen operators that lower to primitives, a file a family.
#pragma once

#include "planner/import/common/rule_table.h"
#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

// By name without overload, and outside ATen with its namespace: a rule
// declines overloads that it does not know. Of a view, `op_` changes only the
// layout, and `op_copy` is the same rule with its views copied.
using Rules = RuleTable<AtenCall>;

const Rules& AllRules();
// These come first for a call that takes a complex tensor.
const Rules& ComplexRules();

// The same bytes as another type. The last axis must hold whole elements of it.
Tensor Reinterpret(Tensor x, DType dtype);
// A view with one more axis: of the real and imaginary parts of a complex
// tensor, or of extent 1.
Tensor PartsOf(const Tensor& x);

// What to do about a quantised operator that stays opaque. Empty for others.
std::string QuantizationAdvice(const SourceNode& node);

void AddViewRules(Rules& rules);
void AddCopyRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddFactoryRules(Rules& rules);
void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);
void AddRecurrentRules(Rules& rules);
void AddFourierRules(Rules& rules);
void AddQuantizedRules(Rules& rules);

void AddWindowRules(Rules& rules);
void AddIndexRules(Rules& rules);
void AddLossRules(Rules& rules);
void AddDerivativeRules(Rules& rules);
void AddNormBackwardRules(Rules& rules);

}  // namespace memplan::pt2
