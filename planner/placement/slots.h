// For buffers of about one size, such as the pages of a cache or a queue.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

// Offsets in the fewest slots, each as large as its largest buffer. Optimal if
// all sizes are equal. Of all constraints, obeys only alignments.
std::vector<int64_t> FillSlots(const Part& part);

}  // namespace memplan
