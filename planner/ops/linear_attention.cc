// Attention through a recurrent state.
#include "planner/ops/family.h"

namespace memplan::ops {

OpRules Rules(For<Op::kLinearAttention>) { return {}; }

}  // namespace memplan::ops
