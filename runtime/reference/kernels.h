// The reference kernels. Each requires math::HasWork, and that routines.cc
// would choose it, or else a kernel that stands before it there.
#pragma once

#include "runtime/core/backend.h"
#include "runtime/reference/routines.h"

namespace memplan::reference {

#define MEMPLAN_ROW(function, ...) Status function(const Call& call);
MEMPLAN_ROUTINES(MEMPLAN_ROW)
#undef MEMPLAN_ROW

// Of a formula in f32: whether it has no function whose code is large.
bool IsArithmetic(const Call& call);

// Of a kIntegerConv: whether it is an ordinary one of bytes, over one or two
// axes; and also depthwise, with the channels of x and of the weight adjacent.
bool IsByteConv(const Call& call);
bool IsDepthwise(const Call& call);

// Of a kRescale: whether it adds or subtracts i8, as TFLite does.
bool IsByteSum(const Call& call);

}  // namespace memplan::reference
