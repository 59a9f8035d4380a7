// Products whose rows each choose a matrix.
#include "planner/ops/family.h"

namespace memplan::ops {

OpRules Rules(For<Op::kRoutedMatmul>) { return {}; }
OpRules Rules(For<Op::kRoutedMatmulBackward>) { return {}; }

}  // namespace memplan::ops
