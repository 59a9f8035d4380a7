#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {

const Rules& AllRules() {
  static const Rules all = {
      AddViewRules,        AddCopyRules,       AddFactoryRules,
      AddElementwiseRules, AddReductionRules,  AddNormRules,
      AddMatmulRules,      AddWindowRules,     AddIndexRules,
      AddLossRules,        AddDerivativeRules, AddNormBackwardRules};
  return all;
}

}  // namespace memplan::pt2
