// Brings a timeline down to a given number of bytes.
#pragma once

#include <cstdint>

#include "planner/transform/recompute/timeline.h"

namespace memplan::recompute {

// Drops storages until no stage holds more than `target`, which it returns. If
// it finds no way within `max_flops` and `max_work`, it returns the bytes at
// the stage where it gave up.
int64_t Relieve(Timeline& timeline, int64_t target, double max_flops,
                int64_t max_work);

// Takes back each repeat that is not needed to stay within `target`.
void HoldWhatFits(Timeline& timeline, int64_t target);

}  // namespace memplan::recompute
