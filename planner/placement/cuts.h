// Cuts a very long part into short ones, so that effort can go to the few
// stretches of time that decide the arena's size.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

// Cuts a plain part where few bytes are live, but nowhere that this would raise
// a section above `peak_bytes`. The buffers that cross a cut are placed at the
// bottom, in the whole problem's `offsets`, and become the new parts' ground.
// Returns no parts if there is no such place.
std::vector<Part> CutPart(const Part& part, int64_t peak_bytes,
                          std::span<int64_t> offsets);

}  // namespace memplan
