#pragma once

#include "runtime/core/status.h"
#include "schema/plan_generated.h"

namespace memplan {

// Checks every index, range and signature of a plan that has passed
// FlatBuffers' verifier. Allocates nothing.
Status Validate(const fb::Plan& plan);

}  // namespace memplan
