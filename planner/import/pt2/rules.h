// The ATen operators that lower to primitives, a file a family.
#pragma once

#include "planner/import/common/rule_table.h"
#include "planner/import/pt2/call.h"

namespace memplan::pt2 {

// By name without overload: a rule declines overloads that it does not know. Of
// a view, `op_` changes only the layout, and `op_copy` is the same rule with
// its views copied.
using Rules = RuleTable<AtenCall>;

const Rules& AllRules();

void AddViewRules(Rules& rules);
void AddCopyRules(Rules& rules);
void AddResizeRules(Rules& rules);
void AddFactoryRules(Rules& rules);
void AddElementwiseRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormRules(Rules& rules);
void AddMatmulRules(Rules& rules);

void AddWindowRules(Rules& rules);
void AddIndexRules(Rules& rules);
void AddLossRules(Rules& rules);
void AddDerivativeRules(Rules& rules);
void AddNormBackwardRules(Rules& rules);

}  // namespace memplan::pt2
