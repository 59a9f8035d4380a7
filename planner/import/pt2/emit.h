// The steps that rules are made of.
#pragma once

#include "planner/import/pt2/call.h"
#include "planner/ir/steps.h"

namespace memplan::pt2 {

// Copies the first argument to the result, which the rule goes on to update.
// The copy vanishes from an in-place form.
inline Tensor CopyOfSelf(Call& call) {
  Tensor y = call.Result();
  Copy(call, call.In(0), y);
  return y;
}

}  // namespace memplan::pt2
