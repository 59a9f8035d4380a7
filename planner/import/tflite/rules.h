// The families of operators that lower to primitives.
#pragma once

#include "planner/import/common/rule_table.h"
#include "planner/import/tflite/call.h"

namespace memplan::tflite {

// A builtin goes by its name, and a custom operator by "CUSTOM." and its own.
// A rule such as "TANH:int16" comes first if the first input has that type.
using Rules = RuleTable<OperatorCall>;

void AddActivationRules(Rules& rules);
void AddArithmeticRules(Rules& rules);
void AddControlRules(Rules& rules);
void AddCopyRules(Rules& rules);
void AddDetectionRules(Rules& rules);
void AddFrameRules(Rules& rules);
void AddIndexRules(Rules& rules);
void AddProductRules(Rules& rules);
void AddRecurrentRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddSpectrumRules(Rules& rules);

const Rules& AllRules();

}  // namespace memplan::tflite
