#include "planner/import/onnx/rules.h"

namespace memplan::onnx {

const Rules& AllRules() {
  static const Rules all = {
      [](Rules& rules) { rules.Add("If Loop Scan SequenceMap", {}); },
      AddViewRules,
      AddCopyRules,
      AddIndexRules,
      AddFactoryRules,
      AddSequenceRules,
      AddElementwiseRules,
      AddReductionRules,
      AddNormRules,
      AddMatmulRules,
      AddWindowRules,
      AddAttentionRules,
      AddResizeRules,
      AddQuantizedRules,
      AddPlannedRules,
      AddClassicalRules};
  return all;
}

}  // namespace memplan::onnx
